"""The deep model: residual blocks of Kronecker products."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, ModuleList
from torch.nn.functional import dropout

from pyg_univgnn.algebra.options import LAZY, check_count, check_number
from pyg_univgnn.algebra.pricing import Pricer, Usage
from pyg_univgnn.kernels.activation import Activation
from pyg_univgnn.kernels.fibres import mean_last, sum_last
from pyg_univgnn.nn.activation import find_activation
from pyg_univgnn.nn.models.kronecker_block import KroneckerBlock
from pyg_univgnn.nn.models.pair_embedding import PairEmbedding
from pyg_univgnn.nn.models.stack import StackedModel
from pyg_univgnn.packed.precision import widen
from pyg_univgnn.packed.pyg_arguments import SparseBatch

EPS = 0.02
"""Added to each variance over pairs. On a very symmetric graph many channels are nearly constant,
and with a smaller value every norm magnifies their rounding errors. A larger one damps the faint
differences that separate hard pairs of graphs.
"""

UNSAVED_EPS = 1e-5
"""That of version 0.3, which did not save it."""

_EPS_KEY = "_extra_state"


class KroneckerGNN(StackedModel):
    r"""A deep network on pairs of nodes, from equation (3) of `"Universal Invariant and Equivariant
    Graph Neural Networks" <https://arxiv.org/abs/1905.04943>`_. It is called like PyG's ``GIN``.

    .. math::
        Z &= \mathrm{norm}(X), \quad a, b, \dots = \rho(\mathrm{Linear}(Z))

        P^3_{ij} &= \frac{1}{\sqrt n} \sum_k a_{ik} b_{kj}, \quad
        P^4_{ij} = \frac{1}{n} \sum_{kl} c_{ik} d_{il} e_{kj} f_{lj} g_{kl}

        X' &= X + \mathrm{MLP}(Z, \mathrm{norm}(P^3), \mathrm{norm}(P^4))

    Each norm is over the pairs of one graph, in one channel. A second residual MLP then updates the
    diagonal. A node is read from its diagonal entry and its row's mean, and a graph from the sum of
    its nodes.

    Args:
        in_channels: Channels of ``x``; 0 if there are none, -1 to take them from the first call.
        hidden_channels: Channels of the state. Multiples of 16 are fastest on a CPU.
        num_layers: How many blocks.
        out_channels: Channels of the output; by default ``hidden_channels``.
        order: 3 has the power of the 3-WL test. 4 adds :math:`P^4`, in a quarter of the channels,
            and separates more. Work grows as :math:`n^{order}` and memory as :math:`n^2`.
        level: As in :class:`UniversalGNN`.
        edge_dim: Channels of ``edge_attr``, if there is one; -1 as above.
        dropout: The probability of dropping an entry of a residual update, or of the last
            layer's input.
        act: :math:`\rho`: a name that PyG resolves, ``"cos"``, or a callable.

    >>> model = KroneckerGNN(4, 32, 3, 2, order=4, level="graph")
    >>> model(torch.randn(4, 4), torch.tensor([[0, 1, 2], [1, 2, 3]])).shape
    torch.Size([1, 2])
    """

    _body = "embedding", "blocks"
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
        self.order, self.dropout = check_count("order", order), check_number("dropout", dropout)
        if self.order not in (3, 4):
            raise ValueError(f"order is {order}, expected 3 or 4; UniversalGNN takes any order")
        if not 0 <= self.dropout <= 1:
            raise ValueError(f"dropout is {dropout}, expected a probability from 0 to 1")
        self.act, width = find_activation(act), self.hidden_channels
        self.embedding = PairEmbedding(self.in_channels, self.edge_dim or 0, width)
        self.blocks = ModuleList(
            KroneckerBlock(width, self.order, self.dropout, self.act) for _ in range(num_layers)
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

    def _rows(self, inputs: SparseBatch) -> Tensor:
        if self.lin_nodes is None:
            rows = self._pairs(inputs)
        else:
            states = self._node_states(inputs)
            nodes = widen(self.act(self.lin_nodes(states)))
            rows = sum_last(inputs.graphs.layout, nodes, 1, self._out_order).to(states.dtype)
        hidden = self.act(self.lin_hidden(self._at_level(rows, inputs.edges)))
        out = self.lin_out(dropout(hidden, self.dropout, self.training))
        return inputs.graphs.spread(out, self._out_order)

    def _pairs(self, inputs: SparseBatch) -> Tensor:
        pairs = self.embedding(inputs)
        for block in self.blocks:
            pairs = block(pairs, inputs.graphs.layout, self._eps)
        return pairs

    def _node_states(self, inputs: SparseBatch) -> Tensor:
        layout, pairs = inputs.graphs.layout, self._pairs(inputs)
        means = mean_last(layout, widen(pairs), 2, 1).to(pairs.dtype)
        return torch.cat([pairs.index_select(0, layout.select(1, (0, 0))), means], dim=1)

    @property
    def _dtype(self) -> torch.dtype:
        return self.lin_out.weight.dtype

    def _price_head(self, pricer: Pricer, rows: int) -> Usage:
        hidden = pricer.bytes(rows * 2 * self.hidden_channels)
        work = rows * (2 * self.hidden_channels + self.out_channels)
        return pricer.step(3 * hidden, 2 * hidden, 2 * hidden, work)

    def _price_body(self, pricer: Pricer) -> Usage:
        features = pricer.size(1, self.in_channels)
        work = 3 * pricer.census.rows(2) * self.hidden_channels
        embedding = pricer.step(2 * features, features, 2 * features, work) + pricer.layout(2)
        blocks = (each.price(pricer) for each in self.modules() if isinstance(each, KroneckerBlock))
        return sum(blocks, embedding)

    def _price_reading(self, pricer: Pricer, num_edges: int) -> Usage:
        embedded = pricer.bytes(num_edges * 2 * self.hidden_channels)
        scattering = pricer.step(2 * embedded, embedded, 2 * embedded)
        return super()._price_reading(pricer, num_edges) + scattering

    def _materialize(self, in_channels: int | None, edge_dim: int | None) -> None:
        self.embedding.materialize(in_channels, edge_dim, self.lin_out.weight)
        if self.in_channels == LAZY and in_channels is not None:
            self.in_channels = in_channels
        if self.edge_dim == LAZY and edge_dim is not None:
            self.edge_dim = edge_dim

    def _saved_widths(self, shapes: Mapping[str, torch.Size]) -> tuple[int | None, int | None]:
        nodes, edges = (shapes.get(f"embedding.{name}.weight") for name in ("nodes", "edges"))
        return nodes[1] - 1 if nodes else None, edges[1] - 1 if edges else None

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
