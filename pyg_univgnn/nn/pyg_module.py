"""What every module on PyG's arguments owes to PyG."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch_geometric.nn import MessagePassing
from torch_geometric.typing import Adj

from pyg_univgnn.algebra.cost import Census, Cost
from pyg_univgnn.algebra.limits import check_cost
from pyg_univgnn.algebra.options import LAZY, check_channels, check_in_channels, check_known
from pyg_univgnn.algebra.pricing import Pricer, Usage
from pyg_univgnn.nn.tracing import refuse_proxy, refuse_script
from pyg_univgnn.nn.weights import records_graph
from pyg_univgnn.packed.graphs import Edges
from pyg_univgnn.packed.pyg_arguments import SparseBatch, check_edge_list, check_pyg, check_widths
from pyg_univgnn.packed.signals import copy_for_signals

Features = Tensor | tuple[Tensor, Tensor] | None
"""``x``. A pair must hold one tensor twice."""


class PyGModule(MessagePassing):  # type: ignore[misc]
    """Reads PyG's arguments for a subclass: checks, lazy widths, the size limit and edge masks.

    It passes no messages. PyG's explainers and ``to_hetero`` find layers by this base class.
    """

    _is_deep = False
    _loaded_while_lazy: frozenset[str] = frozenset()
    __prepare_scriptable__ = refuse_script

    def __init__(self, in_channels: int | tuple[int, int], edge_dim: int | None) -> None:
        super().__init__(aggr=None)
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
            edge_index: The batch's edges. Without them, what they add is left out.
            grad: Whether a backward pass can follow. By default it reaches the weights that are
                not frozen, unless gradients are switched off here.
        """
        check_known(in_channels=self.in_channels, edge_dim=self.edge_dim)
        census = Census.of(sizes)
        pricer = (
            self._pricer(census) if grad is None else Pricer(census, self._dtype.itemsize, grad)
        )
        usage = self._price(pricer)
        if edge_index is not None:
            usage += self._price_edges(pricer, check_edge_list(edge_index, census.rows(1)))
        return pricer.cost(usage, self._is_deep)

    def register_message_forward_hook(self, hook: Any) -> NoReturn:
        raise TypeError(
            f"{type(self).__name__} has no messages for a hook to see. In place of "
            f"to_hetero_with_bases use to_hetero, and in place of AttentionExplainer GNNExplainer"
        )

    @property
    @abstractmethod
    def _dtype(self) -> torch.dtype:
        """Not that of the first parameter, which may be an explainer's mask."""

    @property
    def _third_is_weight(self) -> bool:
        """Whether a floating vector in ``edge_attr`` was meant as ``edge_weight``."""
        return False

    def _pricer(self, census: Census, *inputs: Tensor) -> Pricer:
        return Pricer(census, self._dtype.itemsize, records_graph(self, *inputs))

    @abstractmethod
    def _price(self, pricer: Pricer) -> Usage: ...

    def _price_edges(self, pricer: Pricer, edges: Edges) -> Usage:
        """What the edges add to :meth:`_price`."""
        return self._price_reading(pricer, edges.index.size(1))

    def _price_reading(self, pricer: Pricer, num_edges: int) -> Usage:
        return pricer.edges(num_edges, 1 + (self.edge_dim or 0))

    @abstractmethod
    def _materialize(self, in_channels: int | None, edge_dim: int | None) -> None:
        """Settle each width that is lazy here and not None there, and draw its weights."""

    @abstractmethod
    def _saved_widths(self, shapes: Mapping[str, torch.Size]) -> tuple[int | None, int | None]:
        """``in_channels`` and ``edge_dim``, as far as the shapes of saved weights show them."""

    def _read(
        self,
        x: Features,
        edge_index: Adj,
        edge_weight: Tensor | None,
        edge_attr: Tensor | None,
        batch: Tensor | None,
        batch_size: int | None,
    ) -> SparseBatch:
        """One batch of all the signals in ``x``."""
        refuse_proxy(self, edge_index)
        inputs = check_pyg(
            self,
            *(x, edge_index, edge_weight, edge_attr, batch, batch_size),
            edge_dim=self.edge_dim,
            dtype=self._dtype,
            signals=True,
            third_is_weight=self._third_is_weight,
        )
        if LAZY in (self.in_channels, self.edge_dim):
            self._settle(inputs.x.size(-1), inputs.edge_attr.size(-1))
        check_widths(inputs, self.in_channels, self.edge_dim)
        if self.explain:
            inputs = self._mask_edges(inputs)
        census = inputs.graphs.layout.census.times(inputs.signals.numel())
        pricer = self._pricer(census, inputs.x, inputs.edge_weight, inputs.edge_attr)
        # The sizes alone come first: pricing millions of edges takes a while itself.
        usage = self._price(pricer)
        check_cost(pricer.cost(usage, self._is_deep), self, census)
        inputs = copy_for_signals(inputs)
        usage += self._price_edges(pricer, inputs.edges)
        check_cost(pricer.cost(usage, self._is_deep), self, census)
        return inputs

    @torch.no_grad()
    def _settle(self, in_channels: int | None, edge_dim: int | None) -> None:
        """:meth:`_materialize`, which draws whole layers, but keeping what was loaded of them."""
        loaded = [
            (weight, weight.clone())
            for name, weight in self.named_parameters()
            if name in self._loaded_while_lazy and not is_lazy(weight)
        ]
        self._materialize(in_channels, edge_dim)
        for weight, values in loaded:
            weight.copy_(values)

    def _mask_edges(self, inputs: SparseBatch) -> SparseBatch:
        weight, attr = (
            self.explain_message(features, inputs.x.size(-2)).to(features.dtype)
            for features in (inputs.edge_weight.unsqueeze(1), inputs.edge_attr)
        )
        return replace(inputs, edge_weight=weight.squeeze(1), edge_attr=attr)

    def _load_from_state_dict(
        self, state_dict: Mapping[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if LAZY in (self.in_channels, self.edge_dim):
            shapes = {
                name.removeprefix(prefix): torch.Size() if is_lazy(weight) else weight.shape
                for name, weight in state_dict.items()
                if name.startswith(prefix) and isinstance(weight, Tensor)
            }
            self._settle(*self._saved_widths(shapes))
            if not any(map(is_lazy, state_dict.values())):  # Or its biases were never drawn.
                self._loaded_while_lazy |= set(shapes)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
