"""The base class of the convolutions and the models, which does all that they owe to PyG.

A subclass builds its parts in ``__init__`` and states its ``footprint``. Its ``forward`` turns
PyG's arguments into a ``GraphInput`` with ``_read``, runs the parts, and hands the resulting rows
to ``_output``.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Final

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import UninitializedParameter
from torch_geometric.nn import Linear
from torch_geometric.typing import Adj, Size

from pyg_univgnn import _migrate, _pair_arguments
from pyg_univgnn._algebra import options
from pyg_univgnn._algebra.cost import Census, Cost
from pyg_univgnn._algebra.footprint import Footprint
from pyg_univgnn._algebra.options import LAZY
from pyg_univgnn._batch.batch_scope import LEFT_OUT, BatchVector
from pyg_univgnn._batch.graph_attr import append_graph_attr
from pyg_univgnn._batch.links import warn_of_leak
from pyg_univgnn._batch.nodes import stored_channels, take_size
from pyg_univgnn._batch.pyg_arguments import SparseBatch, check_edge_list, check_pyg, check_widths
from pyg_univgnn._batch.signals import copy_for_signals, refuse_signals, split_signals
from pyg_univgnn._batch.tracing import reading
from pyg_univgnn._ops.admission import Request, admit
from pyg_univgnn._ops.support import TABLES, find_support
from pyg_univgnn._recompute import call_block, recomputed
from pyg_univgnn.graph_input import GraphInput
from pyg_univgnn.nn import _encoders, _lazy, _refusals
from pyg_univgnn.nn._activation import find_activation, resolve_activation
from pyg_univgnn.nn._explainable import Explainable
from pyg_univgnn.nn._part import Part
from pyg_univgnn.nn._repr import constructor_call
from pyg_univgnn.tensor import GraphTensor

LEVEL_ORDERS = {"graph": 0, "node": 1, "edge": 2, "pair": 2, "link": 2}


class PyGModule(Explainable):
    """Takes PyG's arguments: their checks, lazy widths, the size limit and an explainer's masks."""

    in_channels: int
    hidden_channels: Any
    num_layers: int
    out_channels: int
    hops: int | None = None
    max_degree: int | None = None
    level = "node"
    pair_dim: int | None = None
    graph_dim = 0
    supports_edge_weight: Final[bool] = True
    supports_edge_attr: Final[bool] = True

    _is_conv = False
    """Whether it is called like ``GINEConv``, with ``edge_attr`` or a weight in third place."""
    _takes_batch = True
    _takes_two_sides = False
    """Whether the graph may be bipartite."""
    _has_fixed_widths = True
    """If not, ``in_channels`` is a guess, and features of edges are read only with ``edge_dim``."""
    _reads_sparse_x = False
    """Whether a sparse ``x`` can stay sparse."""
    _takes_weights = True
    """If not, the values of a sparse ``adj_t`` are at most features of the edges."""

    _loaded_while_lazy: frozenset[str] = frozenset()
    _warned_of_leak = False

    # What a subclass needs besides public parts.
    _check_count = staticmethod(options.check_count)
    _check_max_degree = staticmethod(options.check_max_degree)
    _resolve_max_degree = staticmethod(options.resolve_max_degree)
    _check_choice = staticmethod(options.check_choice)
    _find_activation = staticmethod(find_activation)
    _pointwise_activation = staticmethod(resolve_activation)
    _refuse_proxy = _refusals.refuse_proxy
    _x_channels = property(lambda self: self.in_channels)
    _recomputed = staticmethod(recomputed)
    _call_block = staticmethod(call_block)

    def __init__(
        self,
        in_channels: int | tuple[int, int] | Module,
        edge_dim: int | Module | None,
        graph_dim: int | Module | None = None,
        **counts: int,
    ) -> None:
        """Each of the ``counts``, such as ``out_channels``, is checked and becomes an attribute."""
        for name in _refusals.MESSAGE_STEPS:
            _refusals.refuse_ignored(self, name, getattr(type(self), name))
        super().__init__(aggr=None)
        if not self._is_conv:
            in_channels = _encoders.take_encoder(self, "in_channels", in_channels)
            edge_dim = _encoders.take_encoder(self, "edge_dim", edge_dim)
        if graph_dim is not None:
            width = _encoders.take_encoder(self, "graph_dim", graph_dim)
            self.graph_dim = options.check_count("graph_dim", width)
        self.in_channels = options.check_in_channels(in_channels, self._takes_two_sides)
        self.edge_dim = (
            None if edge_dim is None else options.check_channels("edge_dim", edge_dim, 0)
        )
        for name, count in counts.items():
            setattr(self, name, options.check_count(name, count, 1))

    # Reading the arguments, and returning the result.

    def _read(
        self,
        x: Any,
        edge_index: Any,
        edge_weight: Any,
        edge_attr: Any,
        batch: BatchVector,
        batch_size: int | None,
        graph_attr: Any = None,
        **more: Any,
    ) -> GraphInput:
        """Return the checked input, with a copy of the graphs for each signal in ``x``."""
        self._refuse_proxy(edge_index)
        _refusals.refuse_one_hop(self, edge_index)
        x = _encoders.encode(self, "in_channels", x)
        edge_attr = _encoders.encode(self, "edge_dim", edge_attr)
        arguments = x, edge_index, edge_weight, edge_attr, batch, batch_size
        return reading(self._read_arguments)(arguments, graph_attr, **more)

    def _read_arguments(
        self,
        arguments: tuple[Any, ...],
        graph_attr: Any,
        size: Size = None,
        pair_attr: GraphTensor | None = None,
        pair_weight: GraphTensor | None = None,
        queries: Tensor | None = None,
        return_states: bool = False,
        flow: str = "source_to_target",
    ) -> GraphInput:
        _pair_arguments.check_expected(self, pair_attr, pair_weight, queries)
        if self._is_conv:  # PyG's convolutions take size by position too.
            x, edge_index, edge_weight, edge_attr, batch, batch_size = arguments
            edge_weight, edge_attr, vector, by_position = take_size(edge_weight, edge_attr, batch)
            batch, size = vector if vector is batch else LEFT_OUT, size or by_position
            arguments = x, edge_index, edge_weight, edge_attr, batch, batch_size
        on_pairs = [p.values for p in (pair_attr, pair_weight) if isinstance(p, GraphTensor)]
        kept_channels = self.num_layers * self.hidden_channels if return_states else 0
        check = partial(self._check_batch, size, flow, on_pairs, kept_channels)
        graph = GraphInput._read(check, self.hops, arguments, pair_attr, pair_weight, queries)
        if self.graph_dim or graph_attr is not None:
            encoder = _encoders.encoder_of(self, "graph_dim")
            inputs = append_graph_attr(graph._batch, graph_attr, self.graph_dim, encoder)
            graph = replace(graph, _batch=inputs)
        if return_states and graph._batch.signals:
            refuse_signals("return_states")
        may_leak = graph.edge_label_index if self.training and not self._warned_of_leak else None
        if may_leak is not None and warn_of_leak(may_leak, graph._batch.edges.index):
            self._warned_of_leak = True
        return graph._without_gaps() if self.level == "graph" else graph

    def _check_batch(
        self, size: Size, flow: str, on_pairs: list[Tensor], kept_channels: int, *arguments: Any
    ) -> SparseBatch:
        weight = self._first_weight()
        inputs = check_pyg(
            self,
            *arguments,
            edge_dim=self.edge_dim,
            dtype=None if weight is None else weight.dtype,
            signals=True,
            third_is_weight=self._is_conv and not self.edge_dim,
            dense=self.hops is None,
            takes_batch=self._takes_batch,
            sparse_x=self._reads_sparse_x,
            size=size,
            takes_weights=self._takes_weights,
            two_sides=self._x_channels if self._takes_two_sides else None,
            is_reversed=flow == "target_to_source",
        )
        if self.hops is None or self.level == "graph":  # Then graphs must not be taken for one.
            inputs = inputs.confirmed()
        if LAZY in (self.in_channels, self.edge_dim):
            _lazy.settle(self, in_channels=inputs.x.size(-1), edge_dim=inputs.edge_attr.size(-1))
        if self._has_fixed_widths:
            check_widths(inputs, self.in_channels, self.edge_dim)
        elif self.edge_dim:
            check_widths(inputs, inputs.x.size(-1), self.edge_dim)
        if self.explain:
            inputs = self._mask_edges(inputs)

        # Last, the size limit. Local pairs are found on the copied graphs, and so count them.
        grad = self._records_graph(inputs.x, inputs.edge_weight, inputs.edge_attr, *on_pairs)
        x_channels = stored_channels(inputs.x) if inputs.x.is_sparse else inputs.x.size(-1)
        copies = inputs.signals.numel() if self.hops is None else 1
        request = self._request(inputs.x.dtype, grad, x_channels, copies, kept_channels)
        if self.hops is None:
            return copy_for_signals(inputs.on(admit(request, self, inputs.graphs, inputs.edges)))
        inputs = copy_for_signals(inputs)
        support = find_support(request, self, inputs.edges, self.hops, self.max_degree)
        return replace(inputs, support=support)

    def _output(
        self, graph: GraphInput, rows: Tensor, node_states: Callable[[], Tensor] | None = None
    ) -> Any:
        """Return rows at the module's ``level`` in the form that the caller expects.

        ``node_states`` gives a model's last state as a row for each node, if an explainer asks.
        """
        if node_states is not None:
            for hook in (self._node_hooks or {}).values():
                hook(self, (), split_signals(node_states(), graph._batch.signals))
        if self.level != "pair":
            if graph._with_gaps is not None:
                rows = graph._with_gaps.graphs.spread(rows, 0)
            rows, targets = split_signals(rows, graph._batch.signals), graph._batch.num_targets
            return rows if targets is None else rows[..., :targets, :]
        if graph._batch.signals:
            refuse_signals("level='pair'", ", or build it with level='edge'")
        return self._for_caller(graph, rows)

    def _for_caller(self, graph: GraphInput, rows: Tensor) -> GraphTensor:
        """Return a tensor on the pairs that remembers how the caller gave ``batch``, or did not."""
        inputs = graph._with_gaps or graph._batch
        return GraphTensor(2, rows, inputs.callers_graphs, inputs.support)

    def _pair_rows(self, graph: GraphInput, pairs: GraphTensor) -> Tensor:
        """Return a row for each edge or for each pair, by ``level``."""
        return graph.at_edges(pairs) if self.level == "edge" else pairs.values

    @property
    def _out_order(self) -> int:
        return LEVEL_ORDERS[self.level]

    def _first_weight(self) -> Tensor | None:
        """Return a weight that shows the dtype and the device. An explainer's mask would not."""
        for part in self.children():
            for weight in part.parameters():
                if not isinstance(weight, UninitializedParameter):
                    return weight
        return None

    # The size limit.

    @abstractmethod
    def footprint(self) -> Footprint:
        """Return the formula for what a call needs, besides the copies of its input."""

    def estimate_cost(
        self,
        sizes: int | Sequence[int] | Tensor,
        edge_index: Adj | None = None,
        *,
        grad: bool | None = None,
    ) -> Cost:
        """Return what ``forward`` compares with the limits, for graphs of these sizes.

        Args:
            sizes: The nodes in one graph, or in each graph of a batch.
            edge_index: The batch's edges. Without them, a sparse graph is assumed. A module with
                ``hops`` needs them, and finds their local pairs.
            grad: Whether a backward pass can follow. By default it reaches the weights that are
                not frozen, unless gradients are switched off here.
        """
        options.check_known(in_channels=self._x_channels, edge_dim=self.edge_dim)
        census = Census.of(sizes)
        edges = None if edge_index is None else check_edge_list(edge_index, census.rows(1))
        weight, grad = self._first_weight(), self._records_graph() if grad is None else grad
        dtype = torch.float32 if weight is None else weight.dtype
        request = self._request(dtype, grad, self._x_channels)
        if self.hops is None:
            return request.cost(census, None if edges is None else edges.index)
        if edges is None:
            raise ValueError("edge_index is None, but the cost of local pairs depends on it")
        costs, footprints = [], {self.hops: request.footprint} | self._further_footprints()
        for hops, footprint in footprints.items():
            reach = find_support(TABLES, "finding the pairs", edges, hops, self.max_degree).reach
            pairs = reach.in_graphs(census.num_graphs if self._takes_batch else 1)
            costs.append(request._replace(footprint=footprint).cost(pairs, edges.index))
        return Cost(max(cost.memory for cost in costs), max(cost.work for cost in costs))

    def _further_footprints(self) -> dict[int, Footprint]:
        """Return what a local module computes on more than its own pairs, by their hops."""
        return {}

    def _head_footprint(self, *widths: int) -> Footprint:
        """Return the footprint of the output, and of an MLP with these other widths before it."""
        per = "edges" if self.level in ("edge", "link") else self._out_order
        total = sum(widths) + self.out_channels
        return Footprint(per, held=self.out_channels, saved=total, scratch=total)

    def _request(
        self,
        dtype: torch.dtype,
        grad: bool,
        x_channels: int,
        copies: int = 1,
        kept_channels: int = 0,
    ) -> Request:
        footprint = self.footprint() + Footprint(1, held=x_channels, saved=x_channels)
        footprint += Footprint("edges", held=8 + (self.edge_dim or 0))
        if kept_channels:
            footprint += Footprint(2, held=kept_channels)
        return Request(footprint, dtype.itemsize, grad, copies)

    def _records_graph(self, *inputs: Tensor) -> bool:
        """Return whether autograd keeps the states. For a head on nodes or graphs it need not."""
        head = ("head", "lin_out") if self._out_order < 2 else ()
        weights = (weight for name, weight in self.named_parameters() if not name.startswith(head))
        return torch.is_grad_enabled() and any(x.requires_grad for x in chain(inputs, weights))

    # Lazy widths, saved options and repr.

    @abstractmethod
    def _readers(self) -> _lazy.Readers:
        """Return the first layers, whose widths may be lazy. A listed one need not exist."""

    def _draw_reader(self, name: str) -> None:
        """Draw a first layer that has just got its width."""
        if isinstance(layer := self.get_submodule(name), Linear):
            layer.reset_parameters()

    @property
    def _dense_channels(self) -> int:
        """The channels of ``GraphInput.to_tensor``."""
        is_known = LAZY not in (self.in_channels, self.edge_dim)
        return 1 + (self.edge_dim or 0) + self.in_channels if is_known else LAZY

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if LAZY in (self.in_channels, self.edge_dim):
            _lazy.settle_from_weights(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _option(self, name: str) -> Any:
        if name == "level" and self.level in ("edge", "pair"):
            return f"{self.level!r} #pairs"  # An edge's output is that of its pair.
        return super()._option(name)

    def _rule_out(self, **values: str) -> None:
        """Keep all parts from following loaded weights to options that this model cannot run."""
        for part in self.modules():
            if isinstance(part, Part):
                part._ruled_out = values

    def _defaults(self) -> dict[str, Any]:
        """Return the defaults of the arguments that are None in the constructor's signature."""
        return {}

    def _argument(self, name: str, default: Any) -> Any:
        """Return the value that an argument of the constructor has now."""
        encoder = _encoders.encoder_of(self, name)
        return vars(self).get(name, default) if encoder is None else encoder

    def __repr__(self) -> str:
        return constructor_call(self)

    def __setattr__(self, name: str, value: Any) -> None:
        _refusals.refuse_ignored(self, name, value)
        _migrate.refuse_old(self, name, value)
        super().__setattr__(name, value)
