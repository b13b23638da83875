"""The deep model: residual blocks of Kronecker products."""

from collections.abc import Mapping
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Linear, ModuleList
from torch.nn.functional import dropout
from torch_geometric.typing import Adj

from pyg_univgnn.algebra.options import check_count, check_dropout
from pyg_univgnn.data.arguments import check_devices, check_tuples, id_bound
from pyg_univgnn.data.links import warn_of_leak
from pyg_univgnn.data.pyg_arguments import SparseBatch
from pyg_univgnn.data.reading import tuples_in
from pyg_univgnn.data.signals import repeat_ids, split_signals
from pyg_univgnn.data.tracing import is_traced, reading, traceable
from pyg_univgnn.functional import cat
from pyg_univgnn.nn.activation import find_activation
from pyg_univgnn.nn.first_layers import HopEmbedding, hop_counts
from pyg_univgnn.nn.lazy import Reader
from pyg_univgnn.nn.models.kronecker_block import EPS, KroneckerBlock
from pyg_univgnn.nn.models.link_readout import LinkReadout
from pyg_univgnn.nn.models.pair_embedding import PairEmbedding
from pyg_univgnn.nn.models.stack import StackedModel
from pyg_univgnn.nn.models.wide_path import WidePath
from pyg_univgnn.nn.node_path import normalise, on_graphs, read_rows
from pyg_univgnn.nn.pyg_module import Features
from pyg_univgnn.nn.tracing import refuse_proxy
from pyg_univgnn.nn.weights import GainLinear
from pyg_univgnn.ops.admission import Price
from pyg_univgnn.pointwise import Activation
from pyg_univgnn.tensor import GraphTensor, einsum

UNSAVED_EPS = 1e-5
"""That of version 0.3, which did not save it."""

_EPS_KEY = "_extra_state"
_READOUT = "lin_nodes", "lin_hidden", "lin_out"


class KroneckerGNN(StackedModel):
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

    >>> model = KroneckerGNN(4, 32, 3, 2, order=4, level="graph")
    >>> model(torch.randn(4, 4), torch.tensor([[0, 1, 2], [1, 2, 3]])).shape
    torch.Size([1, 2])
    """

    node_channels = 0  # For a model that version 0.4 pickled whole.
    _eps = UNSAVED_EPS  # For a model that version 0.3 pickled whole.
    _version = 2  # Torch saves it with the weights. It was 1 up to version 0.4.
    _levels = *StackedModel._levels, "link"
    _warned_of_leak = False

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
    ) -> None:
        super().__init__(in_channels, hidden_channels, num_layers, out_channels, level, edge_dim)
        self.order, self.dropout = check_count("order", order), check_dropout(dropout)
        self.act, width = find_activation(act), self.hidden_channels
        self.hops = None if hops is None else check_count("hops", hops, 1)
        if node_channels is None:
            node_channels = 0 if hops is None else max(2 * width, 64)
        self.node_channels = wide = check_count("node_channels", node_channels)
        self.embedding = PairEmbedding(self.in_channels, self.edge_dim or 0, width)
        norm = "graph" if hops is None else "pair"
        if product is None:
            product = "edges" if hops and level == "link" and order == 3 else "pairs"
        if product == "edges" and hops is None:
            raise ValueError("product is 'edges', which needs a local model; pass hops")
        options: Any = {"dropout": dropout, "act": self.act, "norm": norm, "product": product}
        self.blocks = ModuleList(
            KroneckerBlock(width, order=order, **options) for _ in range(num_layers)
        )
        if self.hops is not None:
            self.lin_hops = HopEmbedding(self.hops, width)
        if wide:
            channels, ends_in_pairs = (self.in_channels, wide, width), self._out_order == 2
            self.wide_path = WidePath(channels, num_layers, ends_in_pairs, self.dropout, self.act)
        self._eps = EPS
        if level == "link":
            widths = self.in_channels, width, wide, self.out_channels
            self.links = LinkReadout(widths, hops is not None, self.dropout, self.act)
            return
        if not self._reads_wide_path:
            self.lin_nodes = Linear(2 * width + wide, 2 * width) if self._out_order < 2 else None
            # A sum over the nodes is large. A dense model keeps the draw of earlier versions.
            hidden: Any = partial(GainLinear, gain=0.2) if hops and level == "graph" else Linear
            self.lin_hidden = hidden(2 * width if self._out_order < 2 else width, 2 * width)
        self.lin_out = Linear(wide if self._reads_wide_path else 2 * width, self.out_channels)

    @traceable
    def forward(
        self,
        x: Features,
        edge_index: Adj,
        edge_weight: Tensor | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
        batch_size: int | None = None,
        edge_label_index: Tensor | None = None,  # If keyword-only, torch.fx would fail earlier.
    ) -> Tensor | GraphTensor:
        refuse_proxy(self, edge_index)
        given = edge_index, edge_weight, edge_attr, batch, batch_size
        if self.level != "link":
            if edge_label_index is not None:
                raise TypeError(f"level is {self.level!r}, but only 'link' reads edge_label_index")
            return super().forward(x, *given)
        inputs, queries = reading(self._read_links)(edge_label_index, x, *given)
        self._call_node_hooks(inputs, x, edge_index)
        return split_signals(self.links(inputs, *self._states(inputs), queries), inputs.signals)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._eps = EPS

    def get_extra_state(self) -> Tensor:
        """Weights fit one epsilon, so it is saved with them. A buffer would be rounded by casts."""
        return torch.tensor(self._eps, dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self._eps = float(state)

    def extra_repr(self) -> str:
        hops = "" if self.hops is None else f"hops={self.hops}, "
        return f"order={self.order}, {hops}{super().extra_repr()}"

    @property
    def _reads_wide_path(self) -> bool:
        """And nothing else: an MLP on the pairs would bypass the bound on what they add to it."""
        return bool(self.node_channels) and self.level == "node"

    @property
    def _needs_batch(self) -> bool:
        return self.hops is None or self.level == "graph"

    def _read_links(self, queries: Any, x: Features, *given: Any) -> tuple[SparseBatch, Tensor]:
        if queries is None:
            raise TypeError("level is 'link', so pass the pairs to score as edge_label_index=")
        inputs, queries = self._read(x, *given), check_tuples("edge_label_index", queries, 2)
        check_devices("edge_index", inputs.edges.index, edge_label_index=queries)
        if self.hops and x is None and inputs.is_unbatched and id_bound(queries) > len(inputs.x):
            # The last nodes have lost their edges. A dense model's answers would change with n.
            inputs = self._read(inputs.x.new_empty(id_bound(queries), 0), *given)
        if inputs.signals:
            count = inputs.signals.numel()
            queries = repeat_ids(queries, count, inputs.x.size(0) // count)
        queries = tuples_in(inputs.graphs, "edge_label_index", queries)
        if self.training and not (is_traced() or self._warned_of_leak):
            self._warned_of_leak = warn_of_leak(queries, inputs.edges.index)
        return inputs, queries

    def _embed(self, inputs: SparseBatch) -> Tensor:
        pairs = self.embedding(inputs)
        return pairs if self.hops is None else pairs + self.lin_hops(hop_counts(inputs))

    def _states(self, inputs: SparseBatch) -> tuple[GraphTensor, Tensor]:
        """The last ones, of the pairs and of the wide path."""
        given = inputs.graphs, self._eps, *([] if self.hops is None else [inputs.support])
        if self.node_channels:
            pairs, nodes = self.wide_path(inputs, self._embed, self.blocks, given)
            return on_graphs(inputs, 2, pairs), nodes
        pairs = self._embed(inputs)
        for block in self.blocks:
            pairs = block(pairs, *given)
        return on_graphs(inputs, 2, pairs), inputs.x[:, :0]

    def _pool(self, wide: Tensor, pairs: GraphTensor, out_order: int) -> GraphTensor:
        nodes = self._at_nodes(pairs, wide).apply(cast(Linear, self.lin_nodes)).apply(self.act)
        return (nodes if out_order else einsum("i->", nodes)).to(pairs.values.dtype)

    def _at_nodes(self, pairs: GraphTensor, wide: Tensor) -> GraphTensor:
        rows = read_rows(pairs)
        return cat([rows, rows.with_values(wide)]) if self.node_channels else rows

    def _output(self, inputs: SparseBatch) -> Tensor:
        pairs, hidden = self._states(inputs)
        if not self._reads_wide_path:
            rows = self._at_level(pairs, inputs, partial(self._pool, hidden))
            is_unbounded = self.hops is not None and self._out_order == 2
            hidden = self.act(self.lin_hidden(normalise(rows) if is_unbounded else rows))
        return self.lin_out(dropout(hidden, self.dropout, self.training))

    def _node_states(self, inputs: SparseBatch) -> Tensor:
        return self._at_nodes(*self._states(inputs)).values

    @property
    def _like(self) -> Tensor:
        return (self.links.scorer if self.level == "link" else self).lin_out.weight

    def _readers(self) -> list[Reader]:
        for_x = ["embedding.nodes", *(["wide_path.lin_in"] if self.node_channels else [])]
        for_x += ["links.likeness.lin"] if self.level == "link" else []
        edges = Reader("embedding.edges", 1, x=False)
        return [*(Reader(name, 1, edge_attr=False) for name in for_x), edges]

    def _price(self, input_grad: bool) -> Price:
        blocks = tuple(
            each._price() for each in self.blocks.modules() if isinstance(each, KroneckerBlock)
        )
        width, wide = self.hidden_channels, 2 * self.hidden_channels
        body = "kronecker_gnn", self.in_channels, width, blocks, self.hops or 0, self.node_channels
        if self.level == "link":
            return self._model_price(body, self.links.price(), embedded=wide)
        head = "mlp", (wide + self.node_channels, wide, self.out_channels), wide + self.out_channels
        parts = (part for name, part in self.named_children() if name not in _READOUT)
        return self._model_price(body, head, self._trains(input_grad, *parts), wide)

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        metadata: Mapping[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        errors: list[str],
    ) -> None:
        key = prefix + _EPS_KEY
        has_blocks = any(name.startswith(f"{prefix}blocks.") for name in state_dict)
        # A dict that was built by hand has no version.
        if key not in state_dict and has_blocks and metadata.get("version") == 1:
            body = (name for name, _ in self.named_parameters() if not name.startswith("lin_out."))
            if all(prefix + name in state_dict for name in body):
                state_dict = {key: UNSAVED_EPS, **state_dict}
            else:
                errors.append(
                    f"This is part of a state_dict of version 0.3 or 0.4, and does not say which "
                    f"epsilon KroneckerGNN's norms had; {_how_to_add(key)}"
                )
        reports = missing_keys, unexpected_keys, errors
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, *reports)
        if key in missing_keys:
            missing_keys[missing_keys.index(key)] = _MissingEps(key)


class _MissingEps(str):
    """The key, explained in torch's error. Only torch knows whether a missing key is an error."""

    def __format__(self, spec: str) -> str:
        return (
            f"{self!s} (the epsilon of KroneckerGNN's norms, which is not a parameter. Pass "
            f"strict=False to keep this model's, or {_how_to_add(str(self))})"
        )


def _how_to_add(key: str) -> str:
    return f"add {key!r}: {EPS} to the weights, or {UNSAVED_EPS} if version 0.3 trained them"
