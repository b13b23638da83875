"""The residual block of ``KroneckerGNN``."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import cast

import torch
from torch import Tensor
from torch.nn import Linear, ModuleDict, ModuleList
from torch.nn.functional import dropout, layer_norm

from pyg_univgnn import Footprint
from pyg_univgnn._algebra.equation import products as products_of
from pyg_univgnn._algebra.options import check_choice, check_count, check_dropout, check_positive
from pyg_univgnn._batch.tracing import constant
from pyg_univgnn._kernels.pointwise import Activation
from pyg_univgnn.functional.fusion import fused
from pyg_univgnn.functional.products import edge_product, einsum
from pyg_univgnn.functional.rows import graph_norm, row_norm, update_diagonal, widen
from pyg_univgnn.nn._activation import find_activation
from pyg_univgnn.nn._weights import GainLinear, rescale
from pyg_univgnn.nn.layers._base import TensorLayer
from pyg_univgnn.tensor import GraphTensor

EPS = 0.02
"""Added to each variance over pairs. On a very symmetric graph many channels are nearly constant,
and with a smaller value every norm magnifies their rounding errors. A larger one damps the faint
differences that separate hard pairs of graphs.
"""

TUPLE_GAINS = 3, 3, 4
"""On a state above pairs, the factors, ``lin_products`` and ``lin_out`` start at these multiples of
torch's weights. Otherwise the differences that separate the graphs of Cai, Fürer and Immerman fade
to the size of float64's rounding errors.
"""


class KroneckerBlock(TensorLayer):
    r"""Updates a state on pairs of nodes from products over the cliques that hold each pair.

    .. math::
        Z &= \mathrm{norm}(X), \quad a, b, \dots = \rho(\mathrm{Linear}(Z))

        P^3_{ij} &= \frac{1}{\sqrt n} \sum_k a_{ik} b_{kj}, \quad
        P^4_{ij} = \frac{1}{n} \sum_{kl} c_{ik} d_{il} e_{kj} f_{lj} g_{kl}

        X' &= X + \mathrm{MLP}(Z, \mathrm{norm}(P^3), \mathrm{norm}(P^4))

    A second residual MLP then updates the diagonal. On a local tensor, the sums run over the
    cliques of its pairs.

    Args:
        channels: Of the input and the output, which have order ``state_order``.
        order: 3, or 4 to add :math:`P^4` in a quarter of the channels.
        dropout: The probability of dropping an entry of a residual update.
        act: :math:`\rho`: a name that PyG resolves, ``"cos"``, or a callable.
        norm: ``"graph"`` for ``graph_norm``. With ``"pair"``, no statistic of a graph is used: each
            pair of :math:`X` has a layer norm, :math:`P^3` is the plain sum, and :math:`P^4` the
            sum over the length of its row. With ``"layer"``, the products have that layer norm too.
        product: ``"edges"`` takes :math:`P^3` from ``edge_product``, so that hubs cost less. It
            needs a local tensor and order 3.
        gated: Whether the factors are linear, and the MLP's hidden layer is
            :math:`\rho(\mathrm{Linear}(Z))` times a linear map of the products. It learns faster.
        state_order: With 3 and ``order=4``, the state is on triples, and the only product is
            :math:`\sum_l a_{ljk} b_{ilk} c_{ijl}`. Higher ones follow that pattern.
        eps: What the norms add to a variance.
        pace: It multiplies the results of ``lin_pair`` and ``node_in``, whose weights start larger
            to make up for it. So Adam moves them at that share of its rate, and a high rate does
            not push the activations that follow them to zero for good.

    Shapes:
        - **input:** ``[n, ..., n, channels]`` for each graph, of order ``state_order``
        - **output:** the same

    Attributes:
        factors: Under ``"3"`` the maps to a and b, and under ``"4"`` those to c to g. Above pairs
            there is one list, under ``order``.
        lin_pair: With ``lin_products``, the first layer of the MLP. ``lin_out`` is its second.
        node_in: With ``node_out``, the MLP on the diagonal.

    >>> KroneckerBlock(16)(GraphTensor.from_list([torch.randn(3, 3, 16)]))
    GraphTensor(order=2, graphs=1, nodes=3, channels=16)
    """

    _width_option = "channels"
    _takes_local_pairs = True
    _options = "act", "eps", "gated", "norm", "pace", "product"

    def __init__(
        self,
        channels: int,
        *,
        order: int = 3,
        dropout: float = 0.0,
        act: str | Activation = "relu",
        norm: str = "graph",
        product: str = "pairs",
        gated: bool = False,
        state_order: int = 2,
        eps: float = EPS,
        pace: float = 1.0,
    ) -> None:
        super().__init__()
        channels, order = check_count("channels", channels, 1), check_count("order", order)
        self.dropout, self.act = check_dropout(dropout), find_activation(act)
        self.norm = check_choice("norm", norm, ("graph", "pair", "layer"))
        self.state_order = check_count("state_order", state_order, 2)
        equations = products_of(order, self.state_order)
        self.product = check_choice("product", product, ("pairs", "edges"))
        if isinstance(eps, bool) or not isinstance(eps, int | float) or not eps >= 0:
            raise ValueError(f"eps is {eps!r}, expected a number of at least 0")
        self.gated, self.eps = bool(gated), float(eps)
        self.pace = float(check_positive("pace", pace))
        if order > 3 and product == "edges":
            raise ValueError(
                f"product is 'edges', which order {order} does not have; pass product='pairs'"
            )
        # Each further node multiplies a channel's work by n, so larger cliques get fewer.
        self._widths = widths = {
            k: -(-channels // 4 ** (k - 1 - self.state_order)) for k in equations
        }
        # With no norm of its own, a product of torch's small factors would start too faint.
        factor: Callable[..., Linear]
        factor = Linear if self.norm == "graph" else partial(GainLinear, gain=2)
        mixer: Callable[..., Linear] = Linear
        out: Callable[..., Linear] = Linear
        if self.state_order > 2 and self.norm == "graph" and not gated:
            factor, mixer, out = (partial(GainLinear, gain=gain) for gain in TUPLE_GAINS)
        self.factors = ModuleDict(
            {
                str(k): ModuleList(factor(channels, width) for _ in equations[k].split(","))
                for k, width in widths.items()
            }
        )
        self.lin_products = ModuleDict(
            {str(k): mixer(width, channels, bias=False) for k, width in widths.items()}
        )
        self.lin_pair, self.lin_out = Linear(channels, channels), out(channels, channels)
        self.node_in, self.node_out = Linear(channels, 2 * channels), Linear(2 * channels, channels)
        self._scale_weights()

    def reset_parameters(self) -> None:
        """Draw all the weights again."""
        super().reset_parameters()
        self._scale_weights()

    def _scale_weights(self) -> None:
        # At full size, the random updates of the diagonal would blur the nodes' features. A gated
        # update is cubic in the state, and after a few large steps it would drown that state.
        rescale(self.node_out, 0.3)
        rescale(self.lin_out, 0.1 if self.gated else 1)
        rescale(self.lin_pair, 1 / self.pace)
        rescale(self.node_in, 1 / self.pace)

    @property
    def in_channels(self) -> int:
        return self._cliques[0][1]

    out_channels = in_channels

    @property
    def in_order(self) -> int:  # type: ignore[override]
        return self.state_order

    out_order = in_order

    @fused
    def forward(
        self, x: GraphTensor, eps: float | None = None, weight: GraphTensor | None = None
    ) -> GraphTensor:
        """The updated state.

        Args:
            eps: For this call, in place of the attribute ``eps``.
            weight: Of one channel. It scales each entry of the factors of the products.
        """
        x, eps = self._admit(x), self.eps if eps is None else eps
        x = x + self._hidden(x, eps, weight).apply(self.lin_out).apply(self._dropout)
        # The second residual MLP, on the diagonal.
        norm = partial(layer_norm, normalized_shape=(self.in_channels,))
        slow_down = partial(operator.mul, self.pace)
        mlp = norm, self.node_in, slow_down, self.act, self.node_out, self._dropout
        return update_diagonal(x, *mlp, inplace=True)

    def _hidden(self, x: GraphTensor, eps: float, weight: GraphTensor | None) -> GraphTensor:
        """The hidden layer of the formula's MLP. ``k`` counts the nodes of a product's cliques."""
        z, factors = self._norm(x, eps), {}
        for k, _ in self._cliques:
            factors[k] = self._factors(z, k, weight)
        direct = z.apply(self.lin_pair) * self.pace
        del z  # What has no name is not stored. For the same reason, the steps below pop.
        products = {k: self._product(k, factors.pop(k)) for k in [*factors]}
        if self.norm != "pair":
            products = {k: self._norm(p, eps, k - self.state_order) for k, p in products.items()}
        terms = (products.pop(k).to(x.dtype).apply(self.lin_products[str(k)]) for k in [*products])
        if self.gated:
            return reduce(operator.add, terms) * direct.apply(self.act)
        return reduce(operator.add, terms, direct).apply(self.act)

    def _factors(self, z: GraphTensor, k: int, weight: GraphTensor | None) -> list[GraphTensor]:
        """The factors, in at least float32: their product can pass the range of half precision."""
        linear = (z.apply(lin) for lin in cast(ModuleList, self.factors[str(k)]))
        factors = (widen(factor if self.gated else factor.apply(self.act)) for factor in linear)
        return [factor if weight is None else factor * weight for factor in factors]

    def _product(self, k: int, factors: list[GraphTensor]) -> GraphTensor:
        """The sum, over the cliques of ``k`` nodes that hold an entry, of the factors' product."""
        if self.product == "edges":
            return edge_product(*factors)
        product = einsum(_equation(k, self.state_order), *factors)
        if self.norm == "pair" and k > self.state_order + 1:
            return product / einsum("ik->ij", product[..., :1].apply(torch.ones_like))
        return product

    def _norm(self, x: GraphTensor, eps: float, summed: int = 0) -> GraphTensor:
        return graph_norm(x, eps, summed=summed) if self.norm == "graph" else row_norm(x, eps)

    @property
    def _dropout(self) -> Activation:
        return partial(dropout, p=self.dropout, training=self.training)

    @property
    def _cliques(self) -> tuple[tuple[int, int], ...]:
        """For each product: the nodes of its cliques, and its channels."""
        return tuple((k, operator.index(width)) for k, width in self._widths.items())

    def _name(self) -> str:
        state = f", state_order={self.state_order}" if self.state_order > 2 else ""
        return f"{type(self).__name__}({self.in_channels}, order={self._cliques[-1][0]}{state})"

    @property
    def _like(self) -> Tensor:
        weight = getattr(self.lin_out, "weight", None)
        if isinstance(weight, Tensor) and weight.is_floating_point():
            return weight
        # The layer is wrapped or quantized. Quantized layers take float32 on the CPU.
        floats = (weight for weight in self.parameters() if weight.is_floating_point())
        return next(floats, torch.empty(0, dtype=torch.float32, device="cpu"))

    def footprint(self) -> Footprint:
        """Return the formula for what a call needs, without the gradient of its input."""
        width = self.in_channels
        scratch = 5 * width + max(width, 24)  # Narrow products are padded.
        total = Footprint(self.state_order, saved=7 * width, scratch=scratch, work=2 * width)
        for k, channels in self._cliques:
            on_edges = Footprint("edge_triples", work=2 * channels)
            total += on_edges if self.product == "edges" else Footprint(k, work=channels)
        return total + Footprint(1, saved=7 * width, scratch=4 * width)


@constant
def _equation(order: int, state_order: int) -> str:
    return products_of(order, state_order)[order]
