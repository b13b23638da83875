"""The deep model: residual blocks of Kronecker products."""

from collections.abc import Callable, Sequence
from functools import partial
from types import EllipsisType
from typing import Any, Literal, NamedTuple

from torch import Tensor
from torch.nn import Linear, Module, ModuleList
from torch_geometric.nn import Aggregation
from torch_geometric.typing import Adj

from pyg_univgnn import Footprint, GraphTensor, cat
from pyg_univgnn.nn import (
    GraphHead,
    GraphInput,
    HopEmbedding,
    KroneckerBlock,
    LayerState,
    LinkHead,
    NodeHead,
    PairEncoder,
    PairFeatures,
    PairHead,
    TupleEncoder,
    WidePath,
    pool_rows,
)
from pyg_univgnn.nn.base import PyGModule

State = tuple[GraphTensor, ...]
"""What passes from layer to layer: the pairs or longer tuples, and any nodes of the wide path."""


class _Choices(NamedTuple):
    """What follows from the options of a ``KroneckerGNN``. Its parts are told each of these."""

    is_local: bool
    """A local model also embeds hop counts, and its heads on pairs and links read more."""
    max_degree: int | None
    node_channels: int
    norm: str
    product: str
    rows: str
    """How a node pools its row: see ``pool_rows``."""
    walk_length: int
    readout: Any
    pace: float


def _default_pace(norm: str) -> float:
    """The graph norm centres each channel, which keeps the units alive at the full pace."""
    return 1.0 if norm == "graph" else 0.25


class KroneckerGNN(PyGModule):
    """A deep network on pairs of nodes, from equation (3) of `"Universal Invariant and Equivariant
    Graph Neural Networks" <https://arxiv.org/abs/1905.04943>`_. It is called like PyG's ``GIN``.

    It writes the edges and nodes into a state on pairs, and updates that with a
    :class:`KroneckerBlock` in each layer. A head then reads a node from its diagonal entry and its
    pooled row, or from the wide path if there is one, and a graph from its pooled nodes.

    With ``hops`` the model is local: it keeps only nearby pairs, uses no statistic of a whole
    graph, and needs ``batch`` only for graph-level outputs.

    Args:
        in_channels: Channels of ``x``; 0 if there are none, -1 to take them from the first call.
            Or a module with ``out_channels``, such as :class:`Categories`, to apply to ``x`` first.
        hidden_channels: Channels of the state. Multiples of 16 are fastest on a CPU.
        num_layers: How many blocks.
        out_channels: Channels of the output; by default ``hidden_channels``.
        order: 3 has the power of the 3-WL test. 4 adds products over four nodes, and separates
            more. Work grows as :math:`n^{order}` and memory as :math:`n^2`.
        level: ``"graph"``, ``"node"``, ``"edge"`` or ``"pair"``; or ``"link"`` for a row for each
            column of ``edge_label_index``, whether its nodes are near or far, joined or not.
        edge_dim: Channels of ``edge_attr``, if there is one; -1 or a module as above.
        dropout: The probability of dropping an entry of a residual update, or of the last
            layer's input.
        act: A name that PyG resolves, ``"cos"``, or a callable.
        hops: Keep only the pairs that are at most so many edges apart. At a bounded degree, work
            and memory then grow as :math:`n`.
        max_degree: With ``hops``, a node with more neighbours is a hub. Its edges are kept, but
            the path that joins any other pair may not pass it or end in it. None makes no node a
            hub. The default is 16, but None for links, which need the paths through hubs.
        node_channels: Channels of a wide path on which node features pass as messages, or 0 for
            none. By default a local model has twice ``hidden_channels``, but at least 64. A dense
            one has none, and nor has one with ``level="graph"``.
        product: That of :class:`KroneckerBlock`. By default ``"edges"`` for a local model of links
            at order 3, and otherwise ``"pairs"``.
        gated: Whether each :class:`KroneckerBlock` multiplies its products by a gate.
        norm: That of the blocks: ``"graph"``, the default of a dense model, ``"pair"``, that of a
            local one, or ``"layer"``, with which a node reads its row's sum.
        pair_dim: Channels of ``pair_attr``, if there is one.
        walk_length: Give each pair its :func:`walk_probabilities` of up to so many steps, and its
            :func:`hop_counts`. For those, a local model looks ``walk_length / 2`` hops far.
            The default is twice ``hops``, but at most 8; and 0 for links and with ``pair_dim``.
        jk: As in PyG: ``"cat"``, ``"max"`` or ``"lstm"`` joins what the readout takes from each
            layer. ``"last"`` is the same as ``None``.
        readout: How ``level="graph"`` pools the nodes: one of PyG's aggregations for twice
            ``hidden_channels``, its name, or a list of them. The default is :class:`SumMeanMax`,
            but ``"sum"`` with ``pair_dim``, since a maximum would make forces jump.
        ckpt_grad: Save memory by running the layers again in the backward pass.
        state_order: With 3 and ``order=4``, the blocks keep a state on triples, in memory
            :math:`n^3`, and have the power of the 4-WL test. Any higher one goes with
            ``order=state_order + 1``. The pairs are read from that state.
        graph_dim: Channels of ``graph_attr``, if there is one, or a module as for ``in_channels``.
        pace: That of the blocks and the head. The default is 0.25, but 1 with ``norm="graph"``.

    Shapes:
        - **input:** ``x [..., N, in_channels]``, ``edge_index [2, E]``, ``edge_weight [E]``,
          ``edge_attr [E, edge_dim]``, ``batch [N]``, ``edge_label_index [2, M]``
        - **output:** ``[..., rows, out_channels]``, with B, N, E or M rows by ``level``; for pairs,
          a ``GraphTensor`` that is ``[n, n, out_channels]`` for each graph

    Attributes:
        embedding: The :class:`PairEncoder`.
        features: With ``pair_dim`` or ``walk_length``, the :class:`PairFeatures`.
        lin_hops: With ``hops``, the :class:`HopEmbedding`.
        tuples: With ``state_order`` above 2, the :class:`TupleEncoder`.
        blocks: A :class:`KroneckerBlock` for each layer. Any module from a ``GraphTensor`` to
            another of the same shape can replace one. A ``pair_weight`` reaches it as ``weight=``.
        wide_path: With ``node_channels``, the :class:`WidePath`.
        head: A :class:`NodeHead`, :class:`GraphHead` or :class:`PairHead`. Any module can
            replace it that maps ``(graph, pairs, nodes)`` to a matrix for ``lin_out``. The two
            lists hold the last layer's states, or each layer's if it ``reads_all_layers``.
        lin_out: The last layer, after the head.
        links: For links, the :class:`LinkHead` in the place of those two.

    >>> model = KroneckerGNN(4, 32, 3, 2, order=4, level="graph")
    >>> model(torch.randn(4, 4), torch.tensor([[0, 1, 2], [1, 2, 3]])).shape
    torch.Size([1, 2])
    """

    hidden_channels: int
    _whole_options = ("level",)
    _reads_sparse_x = True

    def __init__(
        self,
        in_channels: int | tuple[int, int] | Module,
        hidden_channels: int,
        num_layers: int,
        out_channels: int | None = None,
        *,
        order: int = 3,
        level: str = "node",
        edge_dim: int | Module | None = None,
        dropout: float = 0.0,
        act: str | Callable[[Tensor], Tensor] = "silu",
        hops: int | None = None,
        max_degree: int | Literal["auto"] | None = "auto",
        node_channels: int | None = None,
        product: str | None = None,
        gated: bool = True,
        norm: str | None = None,
        pair_dim: int | None = None,
        walk_length: int | None = None,
        jk: str | None = None,
        readout: str | Aggregation | Sequence[str | Aggregation] | None = None,
        ckpt_grad: bool = False,
        state_order: int = 2,
        graph_dim: int | Module | None = None,
        pace: float | None = None,
    ) -> None:
        super().__init__(
            in_channels,
            edge_dim,
            graph_dim,
            hidden_channels=hidden_channels,
            num_layers=num_layers,
            out_channels=hidden_channels if out_channels is None else out_channels,
        )
        self.level = self._check_choice("level", level, ("graph", "node", "edge", "pair", "link"))
        self.order, self.dropout = self._check_count("order", order), dropout
        self.hops = None if hops is None else self._check_count("hops", hops, 1)
        self.pair_dim = None if pair_dim is None else self._check_count("pair_dim", pair_dim)
        self.state_order = self._check_count("state_order", state_order, 2)
        self.act, self.ckpt_grad = self._find_activation(act), bool(ckpt_grad)
        choices = self._resolve(
            node_channels, norm, product, readout, jk, max_degree, walk_length, pace
        )
        self.node_channels, self.rows = choices.node_channels, choices.rows
        self.max_degree, self.walk_length = choices.max_degree, choices.walk_length

        features = -1 if self.in_channels == -1 else self.in_channels + self.graph_dim
        width, wide = self.hidden_channels, self.node_channels
        shared: dict[str, Any] = {"dropout": dropout, "act": self.act}
        self.embedding = PairEncoder(features, self.edge_dim, width)
        block: dict[str, Any] = {"order": order, "state_order": state_order, "gated": gated}
        block |= {"norm": choices.norm, "product": choices.product, "pace": choices.pace}
        self.blocks = ModuleList(KroneckerBlock(width, **block | shared) for _ in range(num_layers))
        if state_order > 2:
            self.tuples = TupleEncoder(width, state_order)
        if hops is not None:
            self.lin_hops = HopEmbedding(hops, width)
        if pair_dim or self.walk_length:
            self.features = PairFeatures(
                features,
                width,
                pair_dim=pair_dim or 0,
                walk_length=self.walk_length,
                counts_hops=not choices.is_local,  # A local model has lin_hops for that.
                # A node's output reads the pairs only through the wide path, which weakens them.
                walk_gain=6 if wide and level == "node" else 1,
            )
        if wide:
            path: dict[str, Any] = {"rows": self.rows, "ends_in_pairs": self._out_order == 2}
            self.wide_path = WidePath(features, wide, width, num_layers, **path | shared)
        if level == "link":
            channels = features, width, wide, self.out_channels
            self.links: Module = LinkHead(*channels, is_local=choices.is_local, **shared)
        else:
            head = self._build_head(choices, shared | {"jk": jk, "num_layers": num_layers})
            self.head: Module = head
            self.lin_out: Module = Linear(head.out_channels, self.out_channels)
        # Loaded weights bring their options, but a local model cannot follow those of a dense one.
        if choices.is_local:
            self._rule_out(norm="graph", rows="mean")
        else:
            self._rule_out(product="edges", rows="scaled")

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor] | None,
        edge_index: Adj | None = None,
        edge_weight: Tensor | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | EllipsisType | None = ...,
        batch_size: int | None = None,
        edge_label_index: Tensor | None = None,  # If keyword-only, torch.fx would fail earlier.
        pair_attr: GraphTensor | None = None,
        return_states: bool = False,
        pair_weight: GraphTensor | None = None,
        graph_attr: Tensor | float | None = None,
    ) -> Any:
        """Take PyG's arguments, and five more. The three about pairs need an ``x`` with two axes.

        Args:
            batch: Each node's graph, or None for one graph. If it is left out, edges that look like
                several graphs are an error.
            edge_label_index: The pairs ``[2, M]`` that ``level="link"`` scores.
            pair_attr: Of order 2 and ``pair_dim`` channels, dense or local. It supplies ``batch``,
                and a dense model then needs no ``edge_index``. A local model reads it at the pairs
                within ``hops`` along ``edge_index``.
            return_states: Return ``(output, states)``, with a :class:`LayerState` for each layer.
            pair_weight: Of order 2 and one channel. It scales each pair, the diagonal too, in the
                factors of the products and in the sums of rows. It needs ``norm="layer"``.
            graph_attr: ``[B, graph_dim]``, such as a time step. Each node reads the ``asinh`` of
                its graph's row as further features, so large values do no harm.
        """
        graph = self._read(
            *(x, edge_index, edge_weight, edge_attr, batch, batch_size, graph_attr),
            queries=edge_label_index,
            pair_attr=pair_attr,
            pair_weight=pair_weight,
            return_states=return_states,
        )
        head = self.links if self.level == "link" else self.head
        keeps_all = return_states or getattr(head, "reads_all_layers", False)
        state, layer = self._begin(graph, keeps_all)
        pairs: list[GraphTensor] = []
        nodes: list[GraphTensor] = []  # It stays empty if there is no wide path.
        for place in range(len(self.blocks)):
            state = layer(place, state)
            if keeps_all or place == len(self.blocks) - 1:
                pairs.append(state[0] if self.state_order == 2 else self.tuples.to_pairs(state[0]))
                nodes.extend(state[1:])
        if nodes:
            pairs[-1] = self.wide_path.finish(pairs[-1], nodes[-1])

        rows = head(graph, pairs, nodes)
        rows = rows if self.level == "link" else self.lin_out(rows)
        out = self._output(graph, rows, lambda: self._show(graph, pairs[-1], nodes[-1:]).nodes)
        if not return_states:
            return out
        return out, [self._show(graph, pairs[t], nodes[t : t + 1]) for t in range(len(pairs))]

    def _begin(self, graph: GraphInput, keeps_all: bool) -> tuple[State, Callable[..., State]]:
        """Return the first state, and the function that takes a state through one layer."""
        pairs = self.embedding(graph)
        if self.pair_dim or self.walk_length:
            pairs = pairs + self.features(graph)
        if self.hops is not None:
            pairs = pairs + graph.one_hot_hops().apply(self.lin_hops)
        if self.state_order > 2:
            pairs = self.tuples(pairs)
        start = self.wide_path.start(graph) if self.node_channels else None
        layer: Callable[..., State] = partial(self._layer, graph, start)
        if self.ckpt_grad:
            # A layer runs again with the same random numbers. Its weights are listed only so that
            # changing one in between is an error.
            reads = [self._read_by_layer(graph, place) for place in range(len(self.blocks))]
            layer = self._recomputed(layer, owner=self, reads=reads, each_state=keeps_all)
        state = (pairs,) if start is None else (pairs, start.nodes)
        return state, layer

    def _layer(self, graph: GraphInput, start: Any, place: int, state: State) -> State:
        """Return the state after one block, and after the wide path has traded with the pairs."""
        block = partial(self._call_block, self.blocks[place], weight=graph.pair_weight)
        if start is None:
            return (block(state[0]),)
        pairs, nodes = state
        pairs = block(self.wide_path.write(place, pairs, nodes))
        return pairs, self.wide_path(place, pairs, nodes, start)

    def _show(self, graph: GraphInput, pairs: GraphTensor, wide: list[GraphTensor]) -> LayerState:
        """Return one layer's state as the caller gets it."""
        nodes = cat([pool_rows(graph, pairs, self.rows), *wide])
        # The backward pass reads the state, and the caller may overwrite what they get.
        values = pairs.values.clone() if pairs.values.requires_grad else pairs.values
        return LayerState(nodes.values, self._for_caller(graph, values))

    def _resolve(
        self,
        node_channels: int | None = None,
        norm: str | None = None,
        product: str | None = None,
        readout: Any = None,
        jk: str | None = None,
        max_degree: Any = "auto",
        walk_length: int | None = None,
        pace: float | None = None,
    ) -> _Choices:
        """Return all that follows from the options, and refuse those that do not go together."""
        is_local, level = self.hops is not None, self.level
        if node_channels is None:
            node_channels = (
                max(2 * self.hidden_channels, 64) if is_local and level != "graph" else 0
            )
        if norm is None:
            norm = "pair" if is_local else "graph"
        if product is None:
            product = "edges" if is_local and level == "link" and self.order == 3 else "pairs"
        # Walks would cost a link model d³ at each hub, and pair_attr may stand in for all edges.
        if walk_length is None:
            walk_length = 0 if level == "link" or self.pair_dim else 2 * min(self.hops or 4, 4)
        if readout is None and self.pair_dim:
            readout = "sum"

        if self.state_order > 2 and (is_local or node_channels):
            raise ValueError(
                f"state_order is {self.state_order}, but only a state on pairs has hops or "
                f"node_channels"
            )
        if is_local and norm not in ("pair", "layer"):
            raise ValueError(f"norm is {norm!r}, but a local model has only 'pair' and 'layer'")
        if product == "edges" and not is_local:
            raise ValueError("product is 'edges', which needs a local model; pass hops")
        if level != "graph" and readout not in (None, "sum", "add"):
            raise ValueError(f"level is {level!r}, but only 'graph' has a readout")
        if level == "link" and jk not in (None, "last"):
            raise ValueError(f"jk is {jk!r}, but level='link' reads the last layer alone")
        return _Choices(
            is_local=is_local,
            max_degree=self._resolve_max_degree(max_degree, level == "link") if is_local else None,
            node_channels=self._check_count("node_channels", node_channels),
            norm=norm,
            product=product,
            rows="sum" if norm == "layer" else "scaled" if is_local else "mean",
            walk_length=self._check_count("walk_length", walk_length),
            readout=readout,
            pace=_default_pace(norm) if pace is None else pace,
        )

    def _build_head(
        self, choices: _Choices, shared: dict[str, Any]
    ) -> NodeHead | GraphHead | PairHead:
        width, wide, is_local = self.hidden_channels, self.node_channels, choices.is_local
        shared = shared | {"pace": choices.pace}
        if self.level == "node":
            return NodeHead(width, wide, reads_pairs=not wide, rows=self.rows, **shared)
        if self.level == "graph":
            return GraphHead(width, wide, readout=choices.readout, rows=self.rows, **shared)
        return PairHead(width, at_edges=self.level == "edge", normalises=is_local, **shared)

    def _read_by_layer(self, graph: GraphInput, place: int) -> list[Tensor]:
        wide = self.wide_path.weights_of(place) if self.node_channels else []
        weight = [] if graph.pair_weight is None else [graph.pair_weight.values]
        return [*self.blocks[place].parameters(), *wide, *weight]

    # The base class calls the rest: for the size limit, saved options, repr and lazy widths.

    @property
    def _options(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("act", "rows") if self.hops is None else ("act", "rows", "max_degree")

    def footprint(self) -> Footprint:
        """Return the numbers that a call stores for each row. They are fitted to measured peaks."""
        width, depth, wide = self.hidden_channels, self.num_layers, self.node_channels
        states = depth // 2 + 8 if self.ckpt_grad else 7 * depth + 1  # Those that autograd keeps.
        scratch = 5 * width + max(width, 24)  # Narrow products are padded.
        total = Footprint(self.state_order, saved=states * width, scratch=scratch)
        total += Footprint(1, saved=states * (width + wide), scratch=5 * (width + wide), work=wide)
        total += Footprint("edges", held=width / 2)
        total += Footprint(2, held=(self.pair_dim or 0) + 3 * self.walk_length, work=depth * wide)

        on_edges = any(getattr(block, "product", None) == "edges" for block in self.blocks)
        products = Footprint(self.state_order + 1, work=width)
        products = Footprint("edge_triples", work=2 * width) if on_edges else products
        products += Footprint(4, work=width / 4 if self.order > self.state_order + 1 else 0)
        total += depth * (products + Footprint(self.state_order, work=2 * width))
        total += Footprint(3, work=self.walk_length // 2)

        if self.level == "link":
            total += Footprint(1, held=16 * max(2 * width, wide), saved=16 * max(2 * width, wide))
            return total + Footprint(2, held=4 * width if self.hops else 0, work=24 * width)
        jk = getattr(getattr(self.head, "jk", None), "mode", None)
        total += Footprint(2, held=depth * width if jk else 0)
        return total + self._head_footprint(7 * depth**2 * width if jk == "lstm" else width)

    def _further_footprints(self) -> dict[int, Footprint]:
        steps, hops = self.walk_length, (self.walk_length + 1) // 2
        walks = Footprint(2, held=3 * steps + 48) + Footprint(3, work=steps)
        return {hops: walks} if self.hops and hops > self.hops else {}

    def _defaults(self) -> dict[str, Any]:
        norms = (block.norm for block in self.blocks if isinstance(block, KroneckerBlock))
        return self._resolve()._asdict() | {"pace": _default_pace(next(norms, "graph"))}

    def _readers(self) -> dict[str, tuple[int, tuple[str, ...]]]:
        of_x = "embedding.nodes", "wide_path.lin_in", "links.likeness.lin", "features.ends"
        # Besides x, each of these reads a constant and graph_attr.
        readers = {name: (1 + self.graph_dim, ("in_channels",)) for name in of_x}
        return {**readers, "embedding.edges": (1, ("edge_dim",))}
