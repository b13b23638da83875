"""The deep model: residual blocks of Kronecker products."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Linear, ModuleList
from torch.nn.functional import dropout

from pyg_univgnn.algebra.options import check_count, check_dropout
from pyg_univgnn.data.pyg_arguments import SparseBatch
from pyg_univgnn.functional import cat
from pyg_univgnn.nn.activation import find_activation
from pyg_univgnn.nn.lazy import Reader
from pyg_univgnn.nn.models.kronecker_block import EPS, KroneckerBlock
from pyg_univgnn.nn.models.pair_embedding import PairEmbedding
from pyg_univgnn.nn.models.stack import StackedModel
from pyg_univgnn.ops.admission import Price
from pyg_univgnn.pointwise import Activation
from pyg_univgnn.tensor import GraphTensor, einsum

UNSAVED_EPS = 1e-5
"""That of version 0.3, which did not save it."""

_EPS_KEY = "_extra_state"


class KroneckerGNN(StackedModel):
    """A deep network on pairs of nodes, from equation (3) of `"Universal Invariant and Equivariant
    Graph Neural Networks" <https://arxiv.org/abs/1905.04943>`_. It is called like PyG's ``GIN``.

    It writes the edges and nodes into a state on pairs, and updates that with a
    :class:`KroneckerBlock` in each layer. A node is read from its diagonal entry and its row's
    mean, and a graph from the sum of its nodes.

    Args:
        in_channels: Channels of ``x``; 0 if there are none, -1 to take them from the first call.
        hidden_channels: Channels of the state. Multiples of 16 are fastest on a CPU.
        num_layers: How many blocks.
        out_channels: Channels of the output; by default ``hidden_channels``.
        order: 3 has the power of the 3-WL test. 4 adds products over four nodes, and separates
            more. Work grows as :math:`n^{order}` and memory as :math:`n^2`.
        level: As in :class:`UniversalGNN`.
        edge_dim: Channels of ``edge_attr``, if there is one; -1 as above.
        dropout: The probability of dropping an entry of a residual update, or of the last
            layer's input.
        act: A name that PyG resolves, ``"cos"``, or a callable.

    >>> model = KroneckerGNN(4, 32, 3, 2, order=4, level="graph")
    >>> model(torch.randn(4, 4), torch.tensor([[0, 1, 2], [1, 2, 3]])).shape
    torch.Size([1, 2])
    """

    _eps = UNSAVED_EPS  # For a model that version 0.3 pickled whole.
    _version = 2  # Torch saves it with the weights. It was 1 up to version 0.4.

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
    ) -> None:
        super().__init__(in_channels, hidden_channels, num_layers, out_channels, level, edge_dim)
        self.order, self.dropout = check_count("order", order), check_dropout(dropout)
        self.act, width = find_activation(act), self.hidden_channels
        self.embedding = PairEmbedding(self.in_channels, self.edge_dim or 0, width)
        self.blocks = ModuleList(
            KroneckerBlock(width, order=order, dropout=dropout, act=self.act)
            for _ in range(num_layers)
        )
        self.lin_nodes = Linear(2 * width, 2 * width) if self._out_order < 2 else None
        self.lin_hidden = Linear(2 * width if self._out_order < 2 else width, 2 * width)
        self.lin_out = Linear(2 * width, self.out_channels)
        self._eps = EPS

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._eps = EPS

    def get_extra_state(self) -> Tensor:
        """Weights fit one epsilon, so it is saved with them. A buffer would be rounded by casts."""
        return torch.tensor(self._eps, dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self._eps = float(state)

    def extra_repr(self) -> str:
        return f"order={self.order}, {super().extra_repr()}"

    def _pairs(self, inputs: SparseBatch) -> GraphTensor:
        pairs = self.embedding(inputs)
        for block in self.blocks:
            pairs = block(pairs, inputs.graphs, self._eps)
        return GraphTensor(2, pairs, inputs.graphs)

    def _pool(self, pairs: GraphTensor, out_order: int) -> GraphTensor:
        nodes = _at_nodes(pairs).apply(cast(Linear, self.lin_nodes)).apply(self.act)
        return (nodes if out_order else einsum("i->", nodes)).to(pairs.values.dtype)

    def _output(self, inputs: SparseBatch) -> Tensor:
        hidden = self.act(self.lin_hidden(self._at_level(self._pairs(inputs), inputs, self._pool)))
        return self.lin_out(dropout(hidden, self.dropout, self.training))

    def _node_states(self, inputs: SparseBatch) -> Tensor:
        return _at_nodes(self._pairs(inputs)).values

    @property
    def _like(self) -> Tensor:
        return self.lin_out.weight

    def _readers(self) -> list[Reader]:
        return [
            Reader("embedding.nodes", 1, edge_attr=False),
            Reader("embedding.edges", 1, x=False),
        ]

    def _price(self, input_grad: bool) -> Price:
        blocks = tuple(
            each._price() for each in self.blocks.modules() if isinstance(each, KroneckerBlock)
        )
        body, wide = (
            ("kronecker_gnn", self.in_channels, self.hidden_channels, blocks),
            2 * self.hidden_channels,
        )
        head = "mlp", (wide, wide, self.out_channels), wide + self.out_channels
        return self._model_price(
            body, head, self._trains(input_grad, self.embedding, self.blocks), wide
        )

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


def _at_nodes(pairs: GraphTensor) -> GraphTensor:
    return cat([einsum("ii->i", pairs), einsum("ij->i", pairs, aggr="mean")])


class _MissingEps(str):
    """The key, explained in torch's error. Only torch knows whether a missing key is an error."""

    def __format__(self, spec: str) -> str:
        return (
            f"{self!s} (the epsilon of KroneckerGNN's norms, which is not a parameter. Pass "
            f"strict=False to keep this model's, or {_how_to_add(str(self))})"
        )


def _how_to_add(key: str) -> str:
    return f"add {key!r}: {EPS} to the weights, or {UNSAVED_EPS} if version 0.3 trained them"
