"""The residual block of ``KroneckerGNN``."""

import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Linear, Module, ModuleDict, ModuleList
from torch.nn.functional import dropout

from pyg_univgnn import Footprint
from pyg_univgnn._algebra.equation import products as products_of
from pyg_univgnn._algebra.options import check_choice, check_count, check_dropout
from pyg_univgnn._batch.graphs import Graphs
from pyg_univgnn._batch.precision import widen
from pyg_univgnn._batch.support import Support
from pyg_univgnn._batch.tracing import constant, traceable
from pyg_univgnn._kernels.pointwise import Activation, row_norm
from pyg_univgnn.functional.fusion import chain, fused, norm_of_graphs, through
from pyg_univgnn.functional.products import edge_product
from pyg_univgnn.functional.rows import update_diagonal
from pyg_univgnn.nn._activation import find_activation
from pyg_univgnn.nn._saved_options import notes_defaults
from pyg_univgnn.nn._weights import GainLinear, reset_descendants
from pyg_univgnn.nn.layers._base import TensorLayer
from pyg_univgnn.tensor import GraphTensor, einsum

EPS = 0.02
"""Added to each variance over pairs. On a very symmetric graph many channels are nearly constant,
and with a smaller value every norm magnifies their rounding errors. A larger one damps the faint
differences that separate hard pairs of graphs.
"""

TUPLE_GAINS = 3, 3, 4
"""Of the first weights of the factors, the products and the update, above pairs. With torch's, what
separates graphs of Cai, Fürer and Immerman fades to the size of float64's rounding.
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

    norm = "graph"  # For a block that version 0.4 pickled.
    product = "pairs"
    gated = False
    state_order = 2
    _width_option = "channels"
    _takes_local_pairs = True
    _options = "act", "gated", "norm", "product"
    _ruled_out: tuple[str, ...] = ()
    """Values of ``norm`` and ``product`` that the model around this block cannot run."""

    @notes_defaults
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
    ) -> None:
        super().__init__()
        channels, order = check_count("channels", channels, 1), check_count("order", order)
        self.dropout, self.act = check_dropout(dropout), find_activation(act)
        self.norm = check_choice("norm", norm, ("graph", "pair", "layer"))
        self.state_order = check_count("state_order", state_order, 2)
        equations = products_of(order, self.state_order)
        self.product = check_choice("product", product, ("pairs", "edges"))
        self.gated = bool(gated)
        if order > 3 and product == "edges":
            raise ValueError(
                f"product is 'edges', which order {order} does not have; pass product='pairs'"
            )
        # Each further node multiplies a channel's work by n, so larger cliques get fewer.
        self._widths = widths = {
            k: -(-channels // 4 ** (k - 1 - self.state_order)) for k in equations
        }
        # With no norm of its own, a product of torch's small factors would start too faint.
        factor: Any = Linear if self.norm == "graph" or gated else partial(GainLinear, gain=2)
        mixer: Any = Linear
        out: Any = Linear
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

    @property
    def in_channels(self) -> int:
        return self._cliques[0][1]

    out_channels = in_channels

    @property
    def in_order(self) -> int:  # type: ignore[override]
        return self.state_order

    out_order = in_order

    def reset_parameters(self) -> None:
        reset_descendants(self)

    @traceable
    def forward(
        self,
        x: Any,
        _graphs: Graphs | None = None,
        eps: float = EPS,
        _support: Support | None = None,
        _weight: Tensor | None = None,
    ) -> Any:
        """Call it as ``block(x, eps=0.02)``, where ``eps`` is that of its norms."""
        if _graphs is None:
            self._check(x)
            if self.norm == "graph" and torch.is_grad_enabled():
                x = x.apply(torch.clone)  # The backward pass reads it, and its owner may change it.
            return self._update(x, eps, _weight)
        # KroneckerGNN passes plain rows, which backward hooks and reentrant checkpoints can follow.
        return self._update(
            GraphTensor(self.state_order, x, _graphs, _support), eps, _weight
        ).values

    def _adopt(self, name: str, value: Any) -> bool:
        return value not in self._ruled_out and super()._adopt(name, value)

    def _update(self, x: GraphTensor, eps: float, weight: Tensor | None) -> GraphTensor:
        return update_diagonal(self._update_pairs(x, eps, weight), self._update_nodes, inplace=True)

    def _update_pairs(self, x: GraphTensor, eps: float, weight: Tensor | None) -> GraphTensor:
        x = self._admit(x)
        rows, own, *factors = fused(partial(self._before_products, x, eps), x.values)
        products = [self._product(x, k, weight, factors) for k, _ in self._cliques]
        after = partial(self._after_products, x, eps)
        if self.training and self.dropout:
            return x.with_values(rows + self._drop(fused(partial(after, None), own, *products)[0]))
        return x.with_values(fused(after, rows, own, *products)[0])

    def _before_products(self, like: GraphTensor, eps: float, x: Tensor) -> list[Tensor]:
        """``x`` is handed on, so that its two gradients are added within the same pass."""
        z, acts = through(x, self._norm(like, eps)), [] if self.gated else [self.act]
        # A product can pass the range of half precision, until it has been through its norm.
        factors = [through(z, linear, *acts, widen) for linear in self._factor_maps()]
        return [x, through(z, self.lin_pair), *factors]

    def _factor_maps(self) -> list[Module]:
        return [each for maps in self.factors.values() for each in cast(ModuleList, maps)]

    def _product(
        self, like: GraphTensor, k: int, weight: Tensor | None, factors: list[Tensor]
    ) -> Tensor:
        """It removes its own from the front of ``factors``, so that inference can free them."""
        equation = _equation(k, self.state_order)
        own = [
            like.with_values(factors.pop(0) if weight is None else factors.pop(0) * weight)
            for _ in equation.split(",")
        ]
        product = edge_product(*own) if self.product == "edges" else einsum(equation, *own)
        if self.norm == "pair" and k > self.state_order + 1:
            ones = product.with_values(product.values.new_ones(product.values.size(0), 1))
            product = product / einsum("ik->ij", ones)
        return product.values

    def _after_products(
        self, like: GraphTensor, eps: float, x: Tensor | None, own: Tensor, *products: Tensor
    ) -> list[Tensor]:
        update = through(self._hidden(like, eps, own, products), self.lin_out)
        return [update if x is None else x + update]

    def _hidden(
        self, like: GraphTensor, eps: float, own: Tensor, products: Sequence[Tensor]
    ) -> Tensor:
        def term(k: int, product: Tensor) -> Tensor:
            if self.norm != "pair":
                product = through(product, self._norm(like, eps, summed=k - self.state_order))
            return through(product.to(like.values.dtype), self.lin_products[str(k)])

        terms = (term(k, each) for (k, _), each in zip(self._cliques, products, strict=True))
        if self.gated:
            return reduce(operator.add, terms) * through(own, self.act)
        return through(reduce(operator.add, terms, own), self.act)

    def _norm(self, like: GraphTensor, eps: float, summed: int = 0) -> Activation:
        if self.norm == "graph":
            return partial(norm_of_graphs, like=like, eps=eps, summed=summed)
        return partial(row_norm, eps=eps)

    def _update_nodes(self, nodes: Tensor) -> Tensor:
        norm = partial(row_norm, eps=1e-5)
        return self._drop(chain(nodes, norm, self.node_in, self.act, self.node_out))

    def _drop(self, update: Tensor) -> Tensor:
        return dropout(update, self.dropout, self.training)

    @property
    def _cliques(self) -> tuple[tuple[int, int], ...]:
        """The nodes and the channels of each product."""
        return tuple((k, operator.index(width)) for k, width in self._widths.items())

    def _name(self) -> str:
        state = f", state_order={self.state_order}" * (self.state_order > 2)
        return f"{type(self).__name__}({self.in_channels}, order={self._cliques[-1][0]}{state})"

    @property
    def _like(self) -> Tensor:
        return self.lin_out.weight

    def footprint(self) -> Footprint:
        """Return the formula for what a call needs, without the gradient of its input."""
        width = self.in_channels
        total = Footprint(self.state_order, saved=7 * width, scratch=6 * width, work=2 * width)
        for k, channels in self._cliques:
            total += Footprint("edge_triples" if self.product == "edges" else k, work=channels)
        return total + Footprint(1, saved=7 * width, scratch=4 * width)


@constant
def _equation(order: int, state_order: int) -> str:
    return products_of(order, state_order)[order]
