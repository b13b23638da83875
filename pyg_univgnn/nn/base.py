"""What every module on PyG's arguments owes to PyG."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor
from torch_geometric.typing import Adj, Size

from pyg_univgnn import Footprint
from pyg_univgnn._algebra.cost import Census, Cost
from pyg_univgnn._algebra.options import LAZY, check_channels, check_in_channels, check_known
from pyg_univgnn._batch.batch_scope import BatchVector
from pyg_univgnn._batch.nodes import stored_channels
from pyg_univgnn._batch.pyg_arguments import SparseBatch, check_edge_list, check_pyg, check_widths
from pyg_univgnn._batch.signals import copy_for_signals
from pyg_univgnn._ops.admission import Request, admit
from pyg_univgnn._ops.support import TABLES, find_support
from pyg_univgnn.nn._lazy import LazyWidths
from pyg_univgnn.nn._saved_options import SavedOptions
from pyg_univgnn.nn._tracing import refuse_proxy, refuse_script
from pyg_univgnn.nn._weights import records_graph

Features = Tensor | tuple[Tensor, Tensor] | None
"""``x``. A pair must hold one tensor twice."""


class PyGModule(LazyWidths, SavedOptions):
    """Reads PyG's arguments for a subclass: checks, lazy widths, the size limit and masks."""

    explain_message: Callable[..., Tensor]
    hops: int | None = None
    _takes_batch = True
    _reads_sparse_x = False
    __prepare_scriptable__ = refuse_script

    def __init__(self, in_channels: int | tuple[int, int], edge_dim: int | None) -> None:
        super().__init__()
        self.in_channels = check_in_channels(in_channels)
        self.edge_dim = None if edge_dim is None else check_channels("edge_dim", edge_dim, 0)

    def estimate_cost(
        self,
        sizes: int | Sequence[int] | Tensor,
        edge_index: Adj | None = None,
        *,
        grad: bool | None = None,
    ) -> Cost:
        """What ``forward`` compares with the limits, for graphs with these numbers of nodes.

        Args:
            sizes: The nodes in one graph, or in each graph of a batch.
            edge_index: The batch's edges. Without them, what they add is left out. A module with
                ``hops`` needs them, and finds their local pairs.
            grad: Whether a backward pass can follow. By default it reaches the weights that are
                not frozen, unless gradients are switched off here.
        """
        check_known(in_channels=self.in_channels, edge_dim=self.edge_dim)
        census = Census.of(sizes)
        edges = None if edge_index is None else check_edge_list(edge_index, census.rows(1))
        request = self._request(grad, 1)
        if self.hops is None:
            return request.cost(census, None if edges is None else edges.index)
        if edges is None:
            raise ValueError("edge_index is None, but the cost of local pairs depends on it")
        costs = []
        for hops, footprint in (
            {self.hops: request.footprint} | self._further_footprints()
        ).items():
            reach = find_support(TABLES, "finding the pairs", edges, hops).reach
            pairs = reach.in_graphs(census.num_graphs if self._takes_batch else 1)
            costs.append(request._replace(footprint=footprint).cost(pairs, edges.index))
        return Cost(max(each.memory for each in costs), max(each.work for each in costs))

    @property
    def _third_is_weight(self) -> bool:
        """Whether a floating vector in ``edge_attr`` was meant as ``edge_weight``."""
        return False

    @property
    def _needs_batch(self) -> bool:
        """Whether several graphs that are taken for one give another result."""
        return self.hops is None

    @abstractmethod
    def footprint(self) -> Footprint:
        """Return the formula for what a call needs, besides the copies of its input."""

    def _further_footprints(self) -> dict[int, Footprint]:
        """Return what a local module computes on more than its own pairs, by their hops."""
        return {}

    def _records_graph(self, *inputs: Tensor) -> bool:
        """Return whether autograd would keep the states of a call on these inputs."""
        return records_graph(self, *inputs)

    def _request(self, grad: bool | None, copies: int, *inputs: Tensor) -> Request:
        """``x`` is the first of the ``inputs``, if there are any."""
        is_sparse = inputs and inputs[0].is_sparse
        x_channels = stored_channels(inputs[0]) if is_sparse else self.in_channels
        footprint = self.footprint() + Footprint(1, held=x_channels, saved=x_channels)
        footprint += Footprint("edges", held=8 + (self.edge_dim or 0))
        grad = self._records_graph(*inputs) if grad is None else grad
        return Request(footprint, self._like.dtype.itemsize, grad, copies)

    def _read(
        self,
        x: Features,
        edge_index: Adj,
        edge_weight: Tensor | None,
        edge_attr: Tensor | None,
        batch: BatchVector,
        batch_size: int | None,
        others: Sequence[Tensor] = (),
        pair_outputs: int = 0,
        size: Size = None,
    ) -> SparseBatch:
        """One batch of all the signals in ``x``.

        The price is that of a call which reads ``others`` too, and returns so many more channels.
        """
        refuse_proxy(self, edge_index)
        inputs = check_pyg(
            self,
            *(x, edge_index, edge_weight, edge_attr, batch, batch_size),
            edge_dim=self.edge_dim,
            dtype=self._like.dtype,
            signals=True,
            third_is_weight=self._third_is_weight,
            dense=self.hops is None,
            takes_batch=self._takes_batch,
            sparse_x=self._reads_sparse_x,
            size=size,
        )
        if self._needs_batch:
            inputs = inputs.confirmed()
        if LAZY in (self.in_channels, self.edge_dim):
            self._settle(inputs.x.size(-1), inputs.edge_attr.size(-1))
        check_widths(inputs, self.in_channels, self.edge_dim)
        if self.explain:
            inputs = self._mask_edges(inputs)
        features = inputs.x, inputs.edge_weight, inputs.edge_attr, *others
        request = self._request(None, inputs.signals.numel() if self.hops is None else 1, *features)
        if pair_outputs:
            request = Request(request.footprint + Footprint(2, held=pair_outputs), *request[1:])
        if self.hops is not None:
            inputs = copy_for_signals(inputs)
            return replace(inputs, support=find_support(request, self, inputs.edges, self.hops))
        return copy_for_signals(inputs.on(admit(request, self, inputs.graphs, inputs.edges)))

    def _mask_edges(self, inputs: SparseBatch) -> SparseBatch:
        weight, attr = (
            self.explain_message(features, inputs.x.size(-2)).to(features.dtype)
            for features in (inputs.edge_weight.unsqueeze(1), inputs.edge_attr)
        )
        return replace(inputs, edge_weight=weight.squeeze(1), edge_attr=attr, is_weighted=True)
