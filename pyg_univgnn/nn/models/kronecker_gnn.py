"""The deep model: residual blocks of Kronecker products."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import Module, ModuleList
from torch_geometric.typing import Adj

from pyg_univgnn import Footprint
from pyg_univgnn._algebra.options import check_choice, check_count, check_dropout
from pyg_univgnn._batch.arguments import check_devices, check_tuples, id_bound, implied_nodes
from pyg_univgnn._batch.batch_scope import LEFT_OUT, BatchVector
from pyg_univgnn._batch.links import warn_of_leak
from pyg_univgnn._batch.pyg_arguments import SparseBatch
from pyg_univgnn._batch.signals import refuse_signals
from pyg_univgnn._batch.tables import ids_of
from pyg_univgnn._batch.tracing import is_traced, reading, traceable
from pyg_univgnn._kernels.pointwise import Activation, has_hooks
from pyg_univgnn.nn._activation import find_activation
from pyg_univgnn.nn._lazy import Reader
from pyg_univgnn.nn._option_record import same
from pyg_univgnn.nn._recompute import recomputed
from pyg_univgnn.nn._saved_options import notes_defaults
from pyg_univgnn.nn._tracing import refuse_proxy
from pyg_univgnn.nn.base import Features
from pyg_univgnn.nn.first_layers import HopEmbedding, one_hot_hops
from pyg_univgnn.nn.layers.kronecker_block import EPS, KroneckerBlock
from pyg_univgnn.nn.models import pair_attr as pair_input
from pyg_univgnn.nn.models.kronecker_head import HEAD_PARTS, KroneckerHead, State
from pyg_univgnn.nn.models.link_readout import LinkReadout, queries_in
from pyg_univgnn.nn.models.pair_embedding import PairEmbedding, PairFeatures, hops_for_walks
from pyg_univgnn.nn.models.saved_eps import SavedEps
from pyg_univgnn.nn.models.tuples import TupleEmbedding, read_pairs
from pyg_univgnn.nn.models.wide_path import WidePath
from pyg_univgnn.nn.node_path import on_graphs
from pyg_univgnn.nn.readout import Choice
from pyg_univgnn.tensor import GraphTensor


class LayerState(NamedTuple):
    """What :class:`KroneckerGNN` holds after one layer.

    Attributes:
        nodes: ``[N, 2 * hidden_channels + node_channels]``: each node's diagonal entry, the pooled
            entries of its row, and its channels of the wide path.
        pairs: ``[n, n, hidden_channels]`` for each graph.

    >>> model = KroneckerGNN(0, 16, 2)
    >>> _, states = model(None, torch.tensor([[0, 1], [1, 2]]), return_states=True)
    >>> states[-1].nodes.shape, states[-1].pairs
    (torch.Size([3, 32]), GraphTensor(order=2, graphs=1, nodes=3, channels=16))
    """

    nodes: Tensor
    pairs: GraphTensor


class KroneckerGNN(SavedEps, KroneckerHead):
    """A deep network on pairs of nodes, from equation (3) of `"Universal Invariant and Equivariant
    Graph Neural Networks" <https://arxiv.org/abs/1905.04943>`_. It is called like PyG's ``GIN``.

    It writes the edges and nodes into a state on pairs, and updates that with a
    :class:`KroneckerBlock` in each layer. A node is read from its diagonal entry and its row's
    mean, and a graph from the sum of its nodes.

    With ``hops`` the model is local: it keeps only nearby pairs, uses no statistic of a whole
    graph, and needs ``batch`` only for graph-level outputs.

    Args:
        in_channels: Channels of ``x``; 0 if there are none, -1 to take them from the first call.
        hidden_channels: Channels of the state. Multiples of 16 are fastest on a CPU.
        num_layers: How many blocks.
        out_channels: Channels of the output; by default ``hidden_channels``.
        order: 3 has the power of the 3-WL test. 4 adds products over four nodes, and separates
            more. Work grows as :math:`n^{order}` and memory as :math:`n^2`.
        level: As in :class:`UniversalGNN`, or ``"link"`` for a row for each column of
            ``edge_label_index``, whether its nodes are near or far, joined or not.
        edge_dim: Channels of ``edge_attr``, if there is one; -1 as above.
        dropout: The probability of dropping an entry of a residual update, or of the last
            layer's input.
        act: A name that PyG resolves, ``"cos"``, or a callable.
        hops: Keep only the pairs that are at most so many edges apart. At a bounded degree, work
            and memory then grow as :math:`n`.
        node_channels: Channels of a wide path on which node features pass as messages, or 0 for
            none. By default a dense model has none, and a local one twice ``hidden_channels``, but
            at least 64.
        product: As in :class:`KroneckerBlock`. By default ``"edges"`` for a local model of links at
            order 3, and otherwise ``"pairs"``.
        gated: As in :class:`KroneckerBlock`.
        norm: The same. By default ``"graph"``, or for a local model, which does not have that,
            ``"pair"``. With ``"layer"``, a node reads its row's sum.
        pair_dim: Channels of ``pair_attr``, if there is one.
        walk_length: Give each pair its :func:`walk_probabilities` of up to so many steps, and its
            :func:`hop_counts`. A local model looks half as many hops far for them.
        jk: As in PyG: ``"cat"``, ``"max"`` or ``"lstm"`` joins what the readout takes from each
            layer. ``"last"`` is the same as ``None``.
        readout: How ``level="graph"`` pools the nodes, which have twice ``hidden_channels``: one of
            PyG's aggregations, its name, or a list of them.
        ckpt_grad: Save memory by running the layers again in the backward pass.
        state_order: With 3 and ``order=4``, the blocks keep a state on triples, in memory
            :math:`n^3`, and have the power of the 4-WL test. Any higher one goes with
            ``order=state_order + 1``. The pairs are read from that state.

    Shapes:
        - **input:** ``x [..., N, in_channels]``, ``edge_index [2, E]``, ``edge_weight [E]``,
          ``edge_attr [E, edge_dim]``, ``batch [N]``, ``edge_label_index [2, M]``
        - **output:** ``[..., rows, out_channels]``, with B, N, E or M rows by ``level``; for pairs,
          a ``GraphTensor`` that is ``[n, n, out_channels]`` for each graph

    Attributes:
        embedding: The first state. ``nodes`` reads 1 then ``x``, and ``edges`` reads
            ``edge_weight`` then ``edge_attr``.
        blocks: A :class:`KroneckerBlock` for each layer.
        tuples: With ``state_order`` above 2: in ``lins``, a map for each two places of a tuple.
        lin_hops: With ``hops``: the embedding of hop counts.
        features: With ``pair_dim`` or ``walk_length``: ``given`` maps ``pair_attr``, ``walks`` and
            ``hops`` the encodings, and ``ends`` 1 and ``x`` at both nodes of a pair.
        wide_path: ``lin_in`` starts it. In layer t, ``lin_ends[t]`` writes to the pairs,
            and ``lin_own[t]`` and ``updates[t]`` are the MLP. For edges, pairs and links,
            ``lin_last`` adds both nodes at the end.
        lin_out: The last layer, after ``lin_nodes`` and ``lin_hidden``. Edges and pairs have no
            ``lin_nodes``, and nodes with a wide path have neither.
        jk: PyG's ``JumpingKnowledge``. The aggregations are ``readout.aggrs``.
        links: For links, the readout in their place: ``likeness`` for the cosine, ``lin_factors``
            for the product, and the MLP in ``lin_ends`` and ``scorer``.

    >>> model = KroneckerGNN(4, 32, 3, 2, order=4, level="graph")
    >>> model(torch.randn(4, 4), torch.tensor([[0, 1, 2], [1, 2, 3]])).shape
    torch.Size([1, 2])
    """

    # For a model that an earlier version pickled whole.
    walk_length, ckpt_grad = 0, False
    pair_dim: int | None = None

    _levels = *KroneckerHead._levels, "link"
    _warned_of_leak = False
    _reads_sparse_x = True
    _options = "act", "eps", "jk", "level", "norm", "readout"

    @notes_defaults
    def __init__(
        self,
        in_channels: int | tuple[int, int],
        hidden_channels: int,
        num_layers: int,
        out_channels: int | None = None,
        *,
        order: int = 3,
        level: str = "node",
        edge_dim: int | None = None,
        dropout: float = 0.0,
        act: str | Activation = "relu",
        hops: int | None = None,
        node_channels: int | None = None,
        product: str | None = None,
        gated: bool = False,
        norm: str | None = None,
        pair_dim: int | None = None,
        walk_length: int = 0,
        jk: str | None = None,
        readout: Choice = "sum",
        ckpt_grad: bool = False,
        state_order: int = 2,
    ) -> None:
        super().__init__(in_channels, hidden_channels, num_layers, out_channels, level, edge_dim)
        self.order, self.dropout = check_count("order", order), check_dropout(dropout)
        self.act, width = find_activation(act), self.hidden_channels
        self.hops = None if hops is None else check_count("hops", hops, 1)
        if node_channels is None:
            node_channels = 0 if hops is None else max(2 * width, 64)
        self.node_channels = wide = check_count("node_channels", node_channels)
        self.state_order = check_count("state_order", state_order, 2)
        if self.state_order > 2 and (hops or wide):
            raise ValueError(
                f"state_order is {state_order}, but only a state on pairs has hops or node_channels"
            )
        self.pair_dim = None if pair_dim is None else check_count("pair_dim", pair_dim)
        self.walk_length, self.ckpt_grad = check_count("walk_length", walk_length), bool(ckpt_grad)
        self.jk_mode = (
            None if jk is None else check_choice("jk", jk, ("last", "cat", "max", "lstm"))
        )
        self._sums_nodes = readout in ("sum", "add")
        if level != "graph" and not self._sums_nodes:
            raise ValueError(f"level is {level!r}, but only 'graph' has a readout")
        if level == "link" and self._jumps:
            raise ValueError(f"jk is {jk!r}, but level='link' reads the last layer alone")
        if hops and norm not in (None, "pair", "layer"):
            raise ValueError(f"norm is {norm!r}, but a local model has only 'pair' and 'layer'")
        self._sums_rows = norm == "layer"
        self.embedding = PairEmbedding(self.in_channels, self.edge_dim or 0, width)
        norm = ("graph" if hops is None else "pair") if norm is None else norm
        if product is None:
            product = "edges" if hops and level == "link" and order == 3 else "pairs"
        if product == "edges" and hops is None:
            raise ValueError("product is 'edges', which needs a local model; pass hops")
        options: Any = {"dropout": dropout, "act": self.act, "norm": norm, "product": product}
        options |= {"gated": gated, "state_order": state_order}
        self.blocks = ModuleList(
            KroneckerBlock(width, order=order, **options) for _ in range(num_layers)
        )
        for block in self.blocks:
            cast(KroneckerBlock, block)._ruled_out = ("graph",) if hops else ("edges",)
        if self.state_order > 2:
            self.tuples = TupleEmbedding(width, self.state_order)
        if self.hops is not None:
            self.lin_hops = HopEmbedding(self.hops, width)
        if self._has_features:
            counts = self.in_channels, self.pair_dim or 0, self.walk_length, width
            self.features = PairFeatures(*counts, is_dense=hops is None)
        if wide:
            channels, ends_in_pairs = (self.in_channels, wide, width), self._out_order == 2
            self.wide_path = WidePath(channels, num_layers, ends_in_pairs, self.dropout, self.act)
        self._eps = EPS
        if level == "link":
            widths = self.in_channels, width, wide, self.out_channels
            self.links = LinkReadout(widths, hops is not None, self.dropout, self.act)
        else:
            self._build_head(readout)

    @traceable
    def forward(
        self,
        x: Features,
        edge_index: Adj | None = None,
        edge_weight: Tensor | None = None,
        edge_attr: Tensor | None = None,
        batch: BatchVector = LEFT_OUT,
        batch_size: int | None = None,
        edge_label_index: Tensor | None = None,  # If keyword-only, torch.fx would fail earlier.
        pair_attr: GraphTensor | None = None,
        return_states: bool = False,
        pair_weight: GraphTensor | None = None,
    ) -> Any:
        """PyG's arguments, and four more. The last three do not go with several signals in ``x``.

        Args:
            edge_label_index: The pairs ``[2, M]`` that ``level="link"`` scores.
            pair_attr: Of order 2 and ``pair_dim`` channels, dense or local. It supplies ``batch``,
                and a dense model then needs no ``edge_index``. A local model reads it at the pairs
                within ``hops`` along ``edge_index``.
            return_states: Return ``(output, states)``, with a :class:`LayerState` for each layer.
            pair_weight: Of order 2 and one channel. It scales each pair, the diagonal too, in the
                factors of the products and in the sums of rows. It needs ``norm="layer"``.
        """
        refuse_proxy(self, edge_index)
        given = x, edge_index, edge_weight, edge_attr, batch, batch_size
        read = reading(self._read_call)
        inputs, queries = read(
            edge_label_index, pair_attr, pair_weight, bool(return_states), *given
        )
        self._call_node_hooks(inputs, x, edge_index)
        if queries is None and not return_states:
            return self._at_callers_level(inputs, self._rows(inputs))
        states = self._states(inputs, return_states)
        if queries is None:
            rows = inputs.graphs.spread(self._head(inputs, states), self._out_order)
        else:
            rows = self.links(inputs, on_graphs(inputs, 2, states[-1][0]), states[-1][1], queries)
        out = self._at_callers_level(inputs, rows)
        if not return_states:
            return out
        nodes, like = partial(self._at_nodes, inputs), (inputs.callers_graphs, inputs.support)
        return out, [LayerState(nodes(each), GraphTensor(2, each[0], *like)) for each in states]

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._eps = EPS

    def extra_repr(self) -> str:
        hops = "" if self.hops is None else f"hops={self.hops}, "
        state = f"state_order={self.state_order}, " * (self.state_order > 2)
        return f"order={self.order}, {state}{hops}{super().extra_repr()}"

    def _option(self, name: str) -> Any:
        if name != "norm":
            return super()._option(name)
        # The blocks save their own. Outside them, it only matters whether it is "layer".
        blocks = (each for each in self.blocks.modules() if isinstance(each, KroneckerBlock))
        return f"{next((each.norm for each in blocks), None)!r} #{self._sums_rows}"

    def _adopt(self, name: str, value: Any) -> bool:
        if name == "norm":
            self._sums_rows = same(value, "#True")
        return name == "norm" or super()._adopt(name, value)

    @property
    def _needs_batch(self) -> bool:
        return self.hops is None or self.level == "graph"

    @property
    def _has_features(self) -> bool:
        return bool(self.pair_dim or self.walk_length)

    def _read_call(
        self, queries: Any, pair_attr: Any, pair_weight: Any, return_states: bool, *arguments: Any
    ) -> tuple[SparseBatch, Tensor | None]:
        if queries is not None and self.level != "link":
            raise TypeError(f"level is {self.level!r}, but only 'link' reads edge_label_index")
        if queries is None and self.level == "link":
            raise TypeError("level is 'link', so pass the pairs to score as edge_label_index=")
        x, *given = pair_input.complete(pair_attr, self.pair_dim, self.hops, *arguments)
        if pair_weight is not None and self.state_order > 2:
            raise ValueError(f"state_order is {self.state_order}, but pair_weight needs 2")
        if pair_weight is not None:
            pair_input.check_weight(pair_weight, self._sums_rows, self.level)
        named = {"pair_attr": pair_attr, "pair_weight": pair_weight}
        on_pairs = {name: pairs for name, pairs in named.items() if pairs is not None}
        read = partial(
            self._read,
            others=tuple(pairs.values for pairs in on_pairs.values()),
            pair_outputs=self.num_layers * self.hidden_channels * (return_states > self._jumps),
        )
        inputs = read(x, *given)
        if queries is not None:
            queries = check_tuples("edge_label_index", queries, 2)
            check_devices("edge_index", inputs.edges.index, edge_label_index=queries)
            if (
                self.hops
                and x is None
                and inputs.is_unbatched
                and id_bound(queries) > len(inputs.x)
            ):
                # The last nodes have lost their edges. A dense model's answers would change with n.
                nodes = implied_nodes("edge_label_index", ids_of(queries), dense=False)
                inputs = read(inputs.x.new_empty(nodes, 0), *given)
            queries = queries_in(inputs, queries)
            if self.training and not (is_traced() or self._warned_of_leak):
                self._warned_of_leak = warn_of_leak(queries, inputs.edges.index)
        if inputs.signals and return_states:
            refuse_signals("return_states")
        for name, pairs in on_pairs.items():
            rows: Any = {name: pair_input.rows(name, pairs, inputs)}
            inputs = replace(inputs, **rows)
        return inputs, queries

    def _embed(self, inputs: SparseBatch) -> Tensor:
        pairs = self.embedding(inputs)
        if self._has_features:
            pairs = pairs + self.features(inputs)
        if self.state_order > 2:
            return self.tuples(on_graphs(inputs, 2, pairs)).values
        return pairs if self.hops is None else pairs + self.lin_hops(one_hot_hops(inputs))

    def _on_pairs_alone(self, inputs: SparseBatch, state: list[Tensor]) -> State:
        if self.state_order == 2:
            return state[0], state[1]
        return read_pairs(on_graphs(inputs, self.state_order, state[0])).values, state[1]

    def _states(self, inputs: SparseBatch, returned: bool = False) -> list[State]:
        """Of the last layer, or of each if the caller or the head reads them."""
        of_all_layers = returned or self._jumps
        # A fused block reads its input in the backward pass, and whoever has seen it may change it.
        is_seen = returned or any(map(has_hooks, (*self.children(), *self.blocks)))
        copies = is_seen and torch.is_grad_enabled()
        blocks = [partial(self._call_block, block, inputs, copies) for block in self.blocks]
        if self.node_channels:
            nodes, layers = self.wide_path.unroll(inputs, blocks, partial(self._read_rows, inputs))
        else:
            nodes = inputs.edge_weight.new_empty(inputs.x.size(0), 0)
            layers = [partial(_on_pairs, block) for block in blocks]
        state, states = [self._embed(inputs), nodes], []
        del nodes
        if self.ckpt_grad:
            reads = [self._read_by_layer(inputs, place) for place in range(len(layers))]
            layers = recomputed(layers, self, reads, of_all_layers)
        for layer in layers:
            state = layer(state)
            if of_all_layers:
                states.append(self._on_pairs_alone(inputs, state))
        return states or [self._on_pairs_alone(inputs, state)]

    def _call_block(self, block: Module, inputs: SparseBatch, copies: bool, rows: Tensor) -> Tensor:
        x = on_graphs(inputs, self.state_order, rows.clone() if copies else rows)
        weight = None if inputs.pair_weight is None else x.with_values(inputs.pair_weight)
        return block(x, self._eps, weight).values

    def _read_by_layer(self, inputs: SparseBatch, place: int) -> list[Tensor]:
        parts = [self.blocks[place], *(self.wide_path.parts(place) if self.node_channels else [])]
        weights: list[Tensor] = [each for part in parts for each in part.parameters()]
        return weights if inputs.pair_weight is None else [*weights, inputs.pair_weight]

    def _output(self, inputs: SparseBatch) -> Tensor:
        return self._head(inputs, self._states(inputs))

    def _node_states(self, inputs: SparseBatch) -> Tensor:
        return self._at_nodes(inputs, self._states(inputs)[-1])

    @property
    def _like(self) -> Tensor:
        return (self.links.scorer if self.level == "link" else self).lin_out.weight

    def _readers(self) -> list[Reader]:
        for_x = ["embedding.nodes", *(["wide_path.lin_in"] if self.node_channels else [])]
        for_x += ["links.likeness.lin"] if self.level == "link" else []
        for_x += ["features.ends"] if self._has_features else []
        edges = Reader("embedding.edges", 1, x=False)
        return [*(Reader(name, 1, edge_attr=False) for name in for_x), edges]

    def _further_footprints(self) -> dict[int, Footprint]:
        hops, steps = hops_for_walks(self.hops or 0, self.walk_length), self.walk_length
        walks = Footprint(2, held=3 * steps + 48) + Footprint(3, work=steps)
        return {hops: walks} if hops != self.hops else {}

    @property
    def _body(self) -> list[Module]:
        return [part for name, part in self.named_children() if name not in HEAD_PARTS]

    @property
    def _has_edge_products(self) -> bool:
        return any(getattr(each, "product", None) == "edges" for each in self.blocks)

    def footprint(self) -> Footprint:
        """Return the formula for what a call needs, besides the copies of its input."""
        width, depth, wide = self.hidden_channels, self.num_layers, self.node_channels
        saved = depth // 2 + 9 if self.ckpt_grad else 7 * depth  # In states.
        total = Footprint(self.state_order, saved=saved * width, scratch=6 * width)
        total += Footprint(1, saved=saved * (width + wide), scratch=4 * (width + wide))
        total += Footprint(2, held=(self.pair_dim or 0) + 3 * self.walk_length)
        total += Footprint(2, held=depth * width if self._jumps else 0)
        total += Footprint("edges", held=4 * width)
        work = Footprint(self.state_order, work=2 * width)
        work += Footprint(
            "edge_triples" if self._has_edge_products else self.state_order + 1, work=width
        )
        work += Footprint(4, work=width / 4 if self.order > self.state_order + 1 else 0)
        total += depth * work
        if self.level == "link":
            return (
                total
                + Footprint(1, held=16 * max(2 * width, wide))
                + Footprint(2, held=4 * width, work=24 * width)
            )
        lstm = 10 * depth**2 * width if self.jk_mode == "lstm" else 0
        return total + self._head_footprint(2 * width + wide, 2 * width, lstm)


def _on_pairs(block: Callable[[Tensor], Tensor], state: list[Tensor]) -> list[Tensor]:
    return [block(state[0]), state[1]]
