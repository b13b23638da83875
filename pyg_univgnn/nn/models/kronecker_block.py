"""One residual block of ``KroneckerGNN``."""

import torch
from torch import Tensor
from torch.nn import Linear, ModuleDict, ModuleList
from torch.nn.functional import dropout, layer_norm

from pyg_univgnn.algebra.pricing import Pricer, Usage
from pyg_univgnn.kernels.activation import Activation, compiled_name
from pyg_univgnn.kernels.clique import clique_product, clique_sides, price_clique
from pyg_univgnn.kernels.standardise import standardise
from pyg_univgnn.packed.layout import Layout


class KroneckerBlock(torch.nn.Module):
    """Updates the pairs from products over cliques of 3 to ``order`` nodes, then the diagonal."""

    def __init__(self, channels: int, order: int, dropout: float, act: Activation) -> None:
        super().__init__()
        self.dropout, self.act = dropout, act
        # Each further node multiplies a channel's work by n, so larger cliques get fewer.
        self._widths = {k: -(-channels // 4 ** (k - 3)) for k in range(3, order + 1)}
        self.factors = ModuleDict(
            {
                str(k): ModuleList(Linear(channels, width) for _ in clique_sides(k))
                for k, width in self._widths.items()
            }
        )
        self.lin_products = ModuleDict(
            {str(k): Linear(width, channels, bias=False) for k, width in self._widths.items()}
        )
        self.lin_pair, self.lin_out = Linear(channels, channels), Linear(channels, channels)
        self.node_in, self.node_out = Linear(channels, 2 * channels), Linear(2 * channels, channels)

    def forward(self, pairs: Tensor, layout: Layout, eps: float) -> Tensor:
        sizes = layout.sizes.clamp(min=1).unsqueeze(1)
        scores = standardise(layout, pairs, torch.ones_like(sizes), eps).to(pairs.dtype)
        hidden = self.lin_pair(scores)
        for k in self._widths:
            factors = [self.act(linear(scores)) for linear in self.factors[str(k)].children()]
            product = clique_product(layout, clique_sides(k), factors)
            product = standardise(layout, product, sizes ** (k - 2), eps).to(pairs.dtype)
            hidden = hidden + self.lin_products[str(k)](product)
        pairs = pairs + self._drop(self.lin_out(self.act(hidden)))

        diagonal = layout.select(1, (0, 0))
        nodes = layer_norm(pairs.index_select(0, diagonal), pairs.shape[1:])
        update = self._drop(self.node_out(self.act(self.node_in(nodes))))
        return pairs.index_add_(0, diagonal, update.to(pairs.dtype))

    def price(self, pricer: Pricer) -> Usage:
        channels, rows = self.lin_out.out_features, pricer.census.rows(2)
        state, nodes = pricer.size(2, channels), pricer.size(1, channels)
        factors = sum(pricer.size(2, len(clique_sides(k)) * c) for k, c in self._widths.items())
        products = pricer.size(2, sum(self._widths.values()))
        # ReLU and the sigmoid keep their output alone, but others may keep their input too.
        activated = (factors + state + 2 * nodes) * (1 if compiled_name(self.act) else 2)
        masks = state + nodes if self.training and self.dropout else 0
        saved = state + products + activated + masks + 3 * nodes
        forward = 3 * state + pricer.narrow(5 * state) + masks + 4 * nodes
        total = pricer.step(forward, saved, 2 * state, 2 * rows * channels)
        for k, width in self._widths.items():
            alive = state if pricer.grad else pricer.narrow(3 * state) + factors
            total += price_clique(pricer, k, width, self.lin_out.weight).beside(alive)
        return total

    def _drop(self, update: Tensor) -> Tensor:
        return dropout(update, self.dropout, self.training)
