"""Stream a hidden tensor through torch's own operations: any activation, order, dtype and device.

Each tile is computed, pooled at once, and computed again on the way back.
"""

from collections.abc import Callable, Iterator, Sequence
from math import inf

import torch
from torch import Tensor

from pyg_univgnn.algebra.plan import HiddenPlan
from pyg_univgnn.algebra.pooling import Pooling, Route
from pyg_univgnn.kernels.activation import Activation
from pyg_univgnn.kernels.extremes import lowest_tie
from pyg_univgnn.kernels.tiles import Blocks, Tile, diagonal, tiles
from pyg_univgnn.packed.layout import Layout


class _Tiled:
    def __init__(self, plan: HiddenPlan, layout: Layout, act: Activation, channels: int) -> None:
        self.plan, self.layout, self.act, self.channels = plan, layout, act, channels

    def _preactivations(self, pieces: Tensor) -> Iterator[tuple[int, Tile, Tensor]]:
        """Each tile, with its place in ``layout.groups`` and its entries."""
        plan = self.plan
        sources = self._by_size(plan.broadcast, {plan.in_rank: pieces.detach()})
        for group, (n, count) in enumerate(self.layout.groups):
            for tile in tiles(n, count, plan.order, self.channels, pieces.device.type):
                yield group, tile, tile.broadcast(plan.broadcast, plan.in_rank, sources[group])

    def _piece_grads(
        self, pieces: Tensor, hidden_grad: Callable[[int, Tile, Tensor], Tensor]
    ) -> list[Tensor]:
        plan, total = self.plan, pieces.new_zeros(pieces.shape)
        targets = self._by_size(plan.broadcast, {plan.in_rank: total})
        for group, tile, preactivation in self._preactivations(pieces):
            with torch.enable_grad():
                hidden = self.act(preactivation.requires_grad_())
            (grad,) = torch.autograd.grad(hidden, preactivation, hidden_grad(group, tile, hidden))
            tile.pool_into(plan.broadcast, plan.in_rank, grad, targets[group])
        return [total]

    def _by_size(self, route: Route, levels: dict[int, Tensor]) -> list[Blocks]:
        """Views of the forms in each rank's matrix, one set for each distinct graph size."""
        views: list[Blocks] = [{} for _ in self.layout.groups]
        for rank, matrix in levels.items():
            for view, block in zip(views, self.layout.blocks(matrix, rank), strict=True):
                view.update(zip(route.forms(rank), block.split(self.channels, -1), strict=True))
        return views

    def _filled(self, rank: int, value: float, like: Tensor) -> Tensor:
        width = len(self.plan.pool.forms(rank)) * self.channels
        return like.new_full((self.layout.num_rows(rank), width), value)


class TiledSums(_Tiled):
    """From the pieces to the summed forms of ``plan.out_rank``."""

    needs_outputs = False

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        (pieces,) = inputs
        plan, total = self.plan, self._filled(self.plan.out_rank, 0, pieces)
        targets = self._by_size(plan.pool, {plan.out_rank: total})
        for group, tile, preactivation in self._preactivations(pieces):
            tile.pool_into(plan.pool, plan.out_rank, self.act(preactivation), targets[group])
        return [total]

    def backward(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], grads: Sequence[Tensor]
    ) -> list[Tensor]:
        (pieces,) = inputs
        plan = self.plan
        upstream = self._by_size(plan.pool, {plan.out_rank: grads[0].contiguous()})
        return self._piece_grads(
            pieces, lambda group, tile, _: tile.broadcast(plan.pool, plan.out_rank, upstream[group])
        )


class TiledMaxima(_Tiled):
    """From the pieces to the maxima of every rank up to ``plan.pool.max_rank``."""

    needs_outputs = True

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        (pieces,) = inputs
        maxima = [self._filled(rank, -inf, pieces) for rank in range(self.plan.pool.max_rank + 1)]
        targets = self._levels(maxima)
        for group, tile, preactivation in self._preactivations(pieces):
            hidden = self.act(preactivation)
            for form, best in _windows(tile, targets[group]):
                torch.maximum(
                    best, _reduce(torch.amax, form, diagonal(hidden, form.pattern)), out=best
                )
        return maxima

    def backward(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], grads: Sequence[Tensor]
    ) -> list[Tensor]:
        (pieces,) = inputs
        bars = self._levels([lowest_tie(output) for output in outputs])

        def winners(group: int, tile: Tile, hidden: Tensor) -> Iterator[Tensor]:
            for form, bar in _windows(tile, bars[group]):
                yield diagonal(hidden, form.pattern) >= bar

        # Entries in several tiles may tie, so counting them takes a pass of its own.
        ties = [torch.zeros_like(output) for output in outputs]
        counts = self._levels(ties)
        for group, tile, preactivation in self._preactivations(pieces):
            masks = winners(group, tile, self.act(preactivation))
            for (form, count), mask in zip(_windows(tile, counts[group]), masks, strict=True):
                count += _reduce(torch.sum, form, mask)
        shares = self._levels([(g / tie).contiguous() for g, tie in zip(grads, ties, strict=True)])

        def hidden_grad(group: int, tile: Tile, hidden: Tensor) -> Tensor:
            total, masks = torch.zeros_like(hidden), winners(group, tile, hidden)
            for (form, share), mask in zip(_windows(tile, shares[group]), masks, strict=True):
                diagonal(total, form.pattern).addcmul_(share, mask)
            return total

        return self._piece_grads(pieces, hidden_grad)

    def _levels(self, matrices: Sequence[Tensor]) -> list[Blocks]:
        return self._by_size(self.plan.pool, dict(enumerate(matrices)))


def _windows(tile: Tile, blocks: Blocks) -> Iterator[tuple[Pooling, Tensor]]:
    """The parts of the forms that a tile touches, with an axis of length 1 for each pooled one."""
    for form, block in blocks.items():
        if form.pattern in tile.diagonals:
            window = tile.window(form, block)
            for axis in form.summed:
                window = window.unsqueeze(1 + axis)
            yield form, window


def _reduce(reduction: Callable[..., Tensor], form: Pooling, entries: Tensor) -> Tensor:
    # Given no axes, torch would reduce them all.
    axes = [1 + axis for axis in form.summed]
    return reduction(entries, axes, keepdim=True) if axes else entries
