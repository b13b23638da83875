"""From a model's states to one row for each node, graph, edge or pair.

Every head is called as ``head(graph, pairs, nodes)``. ``pairs`` lists the states on pairs, and
``nodes`` those of the wide path, if there is one. The last of each list is the last layer's. The
others are there only if the head's ``reads_all_layers`` is true.
"""

from collections.abc import Sequence
from copy import copy
from typing import Any

from torch import Tensor
from torch.nn import Linear
from torch.nn.functional import dropout, layer_norm
from torch_geometric.nn import JumpingKnowledge
from torch_geometric.nn.resolver import aggregation_resolver

from pyg_univgnn._algebra.options import check_choice, check_dropout, check_positive
from pyg_univgnn._kernels.pointwise import Activation
from pyg_univgnn.functional import cat, einsum
from pyg_univgnn.graph_input import GraphInput
from pyg_univgnn.nn._activation import find_activation
from pyg_univgnn.nn._option_record import describe, rebuild
from pyg_univgnn.nn._part import Part
from pyg_univgnn.nn._weights import GainLinear, rescale, resize
from pyg_univgnn.nn.parts.pooling import ROW_POOLINGS, pool_rows
from pyg_univgnn.nn.parts.readout import Choice, Readout, SumMeanMax
from pyg_univgnn.nn.parts.wide_path import NodeUpdate, strength
from pyg_univgnn.tensor import GraphTensor

States = Sequence[GraphTensor]


class _Head(Part):
    """Joins what a head takes from each layer, and drops entries of its result."""

    rows: str
    _options: tuple[str, ...] = ("act", "pace")
    _whole_options: tuple[str, ...] = ("jk",)

    def __init__(
        self,
        channels: int,
        jk: str | None,
        num_layers: int,
        dropout: float,
        act: str | Activation,
        pace: float,
    ) -> None:
        """``channels`` are those that the head takes from one layer."""
        super().__init__()
        self.act, self.dropout = find_activation(act), check_dropout(dropout)
        self.pace = float(check_positive("pace", pace))
        jumps = jk is not None and check_choice("jk", jk, ("last", "cat", "max", "lstm")) != "last"
        self.jk = JumpingKnowledge(jk, channels, num_layers) if jumps else None
        self._joined_channels = channels * num_layers if jk == "cat" else channels

    @property
    def reads_all_layers(self) -> bool:
        """Whether the head needs the state after each layer, and not only the last."""
        return self.jk is not None

    def reset_parameters(self) -> None:
        """Draw all the weights again."""
        super().reset_parameters()
        self._make_up_for_pace()

    def _make_up_for_pace(self) -> None:
        for name, layer in self.named_children():
            if name in ("lin_nodes", "lin_hidden"):
                rescale(layer, 1 / self.pace)

    def _activate(self, rows: Tensor) -> Tensor:
        return self.act(rows * self.pace)

    def _join(self, layers: list[Tensor]) -> Tensor:
        return layers[-1] if self.jk is None else self.jk(layers)

    def _wanted(self, states: States) -> States:
        return states if self.reads_all_layers else states[-1:]

    def _at_nodes(self, graph: GraphInput, pairs: States, nodes: States) -> Tensor:
        """Return each node's diagonal entry, its pooled row and its wide path, of all layers."""
        layers = [pool_rows(graph, state, self.rows) for state in self._wanted(pairs)]
        if nodes:
            layers = [cat(both) for both in zip(layers, self._wanted(nodes), strict=True)]
        return self._join([layer.values for layer in layers])

    def _drop(self, rows: Tensor) -> Tensor:
        return dropout(rows, self.dropout, self.training)

    def _option(self, name: str) -> Any:
        return getattr(self.jk, "mode", None) if name == "jk" else super()._option(name)

    def _adopt(self, name: str, value: Any) -> bool:
        if name != "jk":
            return super()._adopt(name, value)
        # The other modes have other weights, or weights of another shape.
        if can_change := {value, self._option("jk")} <= {None, "max"}:
            self.jk = value and JumpingKnowledge(value)
        return can_change


class NodeHead(_Head):
    """An MLP of each node's diagonal entry, its pooled row and its wide path.

    Args:
        channels: Channels of the pairs.
        node_channels: Channels of the wide path, or 0.
        reads_pairs: If not, the head returns the wide path, times the root of ``pace`` where
            features are strong. An MLP of the pairs would bypass the bound on what they add to it.
        rows: As in :func:`pool_rows`.
        jk: As in PyG: ``"cat"``, ``"max"`` or ``"lstm"`` joins the states of ``num_layers`` layers.
        num_layers: How many layers ``jk`` joins.
        dropout: The probability of dropping an entry of the result.
        act: A name that PyG resolves, ``"cos"``, or a callable.
        pace: As in :class:`KroneckerBlock`, for each layer before an activation.

    Shapes:
        - **input:** ``graph``, a list of ``[n, n, channels]``, and one of ``[n, node_channels]``
        - **output:** ``[N, out_channels]``, which is ``2 * channels`` after the MLP

    >>> graph = GraphInput.from_pyg(None, torch.tensor([[0], [1]]))
    >>> NodeHead(1)(graph, [graph.to_tensor()]).shape
    torch.Size([2, 2])
    """

    _options = "act", "pace", "rows"

    def __init__(
        self,
        channels: int,
        node_channels: int = 0,
        *,
        reads_pairs: bool = True,
        rows: str = "mean",
        jk: str | None = None,
        num_layers: int = 1,
        dropout: float = 0.0,
        act: str | Activation = "relu",
        pace: float = 1.0,
    ) -> None:
        width = 2 * channels if reads_pairs else 0
        super().__init__(width + node_channels, jk, num_layers, dropout, act, pace)
        self.rows, self.reads_pairs = check_choice("rows", rows, ROW_POOLINGS), reads_pairs
        self.out_channels = width or self._joined_channels
        if reads_pairs:
            self.lin_nodes = Linear(self._joined_channels, width)
            self.lin_hidden = Linear(width, width)
        self._make_up_for_pace()

    def forward(self, graph: GraphInput, pairs: States, nodes: States = ()) -> Tensor:
        if not self.reads_pairs:
            wide = self._join([state.values for state in nodes])
            # Strong features make a large path, whose noise would at first hide the structure.
            shares = 1 - (1 - self.pace**0.5) * strength(NodeUpdate.bound(graph)).values
            return self._drop(wide * shares.to(wide.dtype))
        hidden = self._activate(self.lin_nodes(self._at_nodes(graph, pairs, nodes)))
        return self._drop(self._activate(self.lin_hidden(hidden.to(pairs[-1].dtype))))


class GraphHead(_Head):
    """One layer on what :class:`NodeHead` reads, a pooling of each graph's nodes, and one more.

    Args:
        readout: None for :class:`SumMeanMax`, ``"sum"`` for the plain sum, or else as in
            :class:`Readout`.

    The other arguments are those of :class:`NodeHead`.

    Shapes:
        - **input:** as in :class:`NodeHead`
        - **output:** ``[B, out_channels]``, which is ``2 * channels``

    >>> graph = GraphInput.from_pyg(None, torch.tensor([[0], [1]]))
    >>> GraphHead(1, readout=["sum", "max"])(graph, [graph.to_tensor()]).shape
    torch.Size([1, 2])
    """

    _options, _whole_options = ("act", "pace", "rows"), ("jk", "readout")

    def __init__(
        self,
        channels: int,
        node_channels: int = 0,
        *,
        readout: Choice | None = None,
        rows: str = "mean",
        jk: str | None = None,
        num_layers: int = 1,
        dropout: float = 0.0,
        act: str | Activation = "relu",
        pace: float = 1.0,
    ) -> None:
        super().__init__(2 * channels + node_channels, jk, num_layers, dropout, act, pace)
        self.rows = check_choice("rows", rows, ROW_POOLINGS)
        self.out_channels = width = 2 * channels
        self.lin_nodes = Linear(self._joined_channels, width)
        self.readout = _build_readout(readout, width)
        pooled = getattr(self.readout, "out_channels", width)
        # The results of the other readouts are larger, so their layer starts smaller.
        is_default = readout is None
        self.lin_hidden = Linear(pooled, width) if is_default else GainLinear(pooled, width, 0.2)
        self._make_up_for_pace()

    def forward(self, graph: GraphInput, pairs: States, nodes: States = ()) -> Tensor:
        hidden = graph.on_nodes(self._activate(self.lin_nodes(self._at_nodes(graph, pairs, nodes))))
        pooled = einsum("i->", hidden).values if self.readout is None else self.readout(hidden)
        return self._drop(self._activate(self.lin_hidden(pooled.to(pairs[-1].dtype))))

    def _option(self, name: str) -> Any:
        if name != "readout":
            return super()._option(name)
        if type(self.readout) is SumMeanMax:
            return None
        aggrs = getattr(self.readout, "aggrs", [self.readout])
        return "sum" if self.readout is None else describe(list(aggrs))

    def _adopt(self, name: str, value: Any) -> bool:
        """No weight is added or replaced, since an optimiser may already hold the present ones."""
        if name != "readout":
            return super()._adopt(name, value)
        if value not in (None, "sum") and (value := rebuild(value, aggregation_resolver)) is None:
            return False
        readout = _build_readout(value, self.out_channels)
        if fits := resize(self.lin_hidden, getattr(readout, "out_channels", self.out_channels)):
            self.readout = readout
        return fits


def _build_readout(choice: Choice | None, width: int) -> SumMeanMax | Readout | None:
    """Return the module for a head's ``readout``, or None for the plain sum."""
    if choice is None:
        return SumMeanMax(width)
    return None if choice in ("sum", "add") else Readout(choice, width)


class PairHead(_Head):
    """One layer on each pair, or on each edge's pair.

    Args:
        at_edges: Whether to return a row for each column of ``edge_index``.
        normalises: Whether each pair has a layer norm first.

    The other arguments are those of :class:`NodeHead`.

    Shapes:
        - **input:** ``graph``, and a list of ``[n, n, channels]``
        - **output:** ``[E, out_channels]``, which is ``2 * channels``, or else the rows for
          ``pairs[-1].with_values``

    >>> graph = GraphInput.from_pyg(None, torch.tensor([[0], [1]]))
    >>> PairHead(1, at_edges=True)(graph, [graph.to_tensor()]).shape
    torch.Size([1, 2])
    """

    def __init__(
        self,
        channels: int,
        *,
        at_edges: bool = False,
        normalises: bool = False,
        jk: str | None = None,
        num_layers: int = 1,
        dropout: float = 0.0,
        act: str | Activation = "relu",
        pace: float = 1.0,
    ) -> None:
        super().__init__(channels, jk, num_layers, dropout, act, pace)
        self.at_edges, self.normalises, self.out_channels = at_edges, normalises, 2 * channels
        self.lin_hidden = Linear(self._joined_channels, self.out_channels)
        self._make_up_for_pace()

    def forward(self, graph: GraphInput, pairs: States, nodes: States = ()) -> Tensor:
        layers = [graph.at_edges(x) if self.at_edges else x.values for x in self._wanted(pairs)]
        return self._read(layers)

    def _read(self, layers: list[Tensor]) -> Tensor:
        if self.normalises:
            layers = [layer_norm(rows, rows.shape[1:]) for rows in layers]
        return self._drop(self._activate(self.lin_hidden(self._join(layers))))


class Symmetric(PairHead):
    """Makes a :class:`PairHead` give (i, j) and (j, i) the same row, which is the mean of its two.

    That holds with dropout too, and for an edge that is listed in only one direction. The
    weights are those of ``head``, under the same names.

    Shapes:
        - **input:** as in :class:`PairHead`
        - **output:** the same as that of ``head``

    >>> from pyg_univgnn.nn import KroneckerGNN
    >>> model = KroneckerGNN(2, 16, 2, 1, level="edge")
    >>> model.head = Symmetric(model.head)
    >>> forth, back = model(torch.randn(2, 2), torch.tensor([[0, 1], [1, 0]]))
    >>> forth.allclose(back)
    True
    """

    def __init__(self, head: PairHead) -> None:
        if not isinstance(head, PairHead):
            raise TypeError(
                f"head is a {type(head).__name__}, expected the PairHead of a model with "
                f"level='edge' or 'pair'"
            )
        # It takes over the head's layers and options, so that weights keep their names.
        vars(self).update({k: copy(v) if isinstance(v, dict) else v for k, v in vars(head).items()})

    def forward(self, graph: GraphInput, pairs: States, nodes: States = ()) -> Tensor:
        # All pairs are read, since the reverse of an edge need not be an edge.
        rows = pairs[-1].with_values(self._read([x.values for x in self._wanted(pairs)]))
        rows = (rows + einsum("ji->ij", rows)) / 2
        return graph.at_edges(rows) if self.at_edges else rows.values
