"""Stream a hidden tensor: each tile is computed, pooled at once, and computed again going back."""

from collections.abc import Callable, Iterator, Sequence
from math import inf

import torch
from torch import Tensor

from pyg_univgnn.algebra.plan import HiddenPlan
from pyg_univgnn.algebra.pooling import Pooling, Route
from pyg_univgnn.algebra.pricing import Pricer
from pyg_univgnn.backends.reference.maxima import lowest_tie
from pyg_univgnn.backends.reference.routes import average, follow
from pyg_univgnn.backends.reference.tiles import Blocks, Tile, diagonal, largest_tile, tiles
from pyg_univgnn.data.layout import Layout
from pyg_univgnn.pointwise import Activation, from_key, with_gradient


def run(
    plan: HiddenPlan, layout: Layout, act: str, mean: bool, lower: Tensor, pieces: Tensor
) -> tuple[Tensor, Tensor]:
    pieces, rank = _joined(plan, layout, lower, pieces), plan.out_rank
    sums = _Sums(plan, layout, from_key(act), pieces).forward()
    if rank == 1:
        return sums, sums.new_empty(0, 0)
    below = follow(plan.pool, layout, sums, rank, rank - 1)
    return below, average(plan.pool, layout, sums, rank) if mean else sums


def gradient(
    plan: HiddenPlan, layout: Layout, act: str, mean: bool, *tensors: Tensor
) -> tuple[Tensor, Tensor]:
    (lower, pieces, grad, grad_top), rank = tensors, plan.out_rank
    if rank > 1:
        grad = follow(plan.pool, layout, grad, rank - 1, rank)
        grad += average(plan.pool, layout, grad_top, rank) if mean else grad_top
    grad = _Sums(plan, layout, from_key(act), _joined(plan, layout, lower, pieces)).backward(grad)
    if not lower.size(1):
        return torch.empty_like(lower), grad
    return follow(plan.broadcast, layout, grad, plan.in_rank, plan.in_rank - 1), grad


def price(pricer: Pricer, plan: HiddenPlan, channels: int) -> tuple[int, int]:
    """The bytes of scratch memory, forward and backward."""
    tile = pricer.bytes(largest_tile(pricer.census, plan.order, channels, pricer.device))
    joined = pricer.forms(plan.broadcast, plan.in_rank, channels)
    sums = pricer.forms(plan.pool, plan.out_rank, channels)
    return joined + 3 * tile + sums, joined + 5 * tile + sums


def _joined(plan: HiddenPlan, layout: Layout, lower: Tensor, pieces: Tensor) -> Tensor:
    if not lower.size(1):
        return pieces
    return follow(plan.broadcast, layout, lower, plan.in_rank - 1, plan.in_rank).add_(pieces)


class _Tiled:
    def __init__(self, plan: HiddenPlan, layout: Layout, act: Activation, pieces: Tensor) -> None:
        self.plan, self.layout, self.act, self.pieces = plan, layout, act, pieces.detach()
        self.channels = pieces.size(1) // len(plan.broadcast.forms(plan.in_rank))

    def _preactivations(self) -> Iterator[tuple[int, Tile, Tensor]]:
        """Each tile, with its place in ``layout.groups`` and its entries."""
        plan = self.plan
        sources = self._by_size(plan.broadcast, {plan.in_rank: self.pieces})
        for group, (n, count) in enumerate(self.layout.groups):
            for tile in tiles(n, count, plan.order, self.channels, self.pieces.device.type):
                yield group, tile, tile.broadcast(plan.broadcast, plan.in_rank, sources[group])

    def _piece_grads(self, hidden_grad: Callable[[int, Tile, Tensor], Tensor]) -> Tensor:
        plan, total = self.plan, self.pieces.new_zeros(self.pieces.shape)
        targets = self._by_size(plan.broadcast, {plan.in_rank: total})
        for group, tile, preactivation in self._preactivations():
            hidden, pull_back = with_gradient(self.act, preactivation)
            grad = pull_back(hidden_grad(group, tile, hidden))
            tile.pool_into(plan.broadcast, plan.in_rank, grad, targets[group])
        return total

    def _by_size(self, route: Route, levels: dict[int, Tensor]) -> list[Blocks]:
        """Views of the forms in each rank's matrix, one set for each distinct graph size."""
        views: list[Blocks] = [{} for _ in self.layout.groups]
        for rank, matrix in levels.items():
            for view, block in zip(views, self.layout.blocks(matrix, rank), strict=True):
                view.update(zip(route.forms(rank), block.split(self.channels, -1), strict=True))
        return views

    def _filled(self, rank: int, value: float) -> Tensor:
        width = len(self.plan.pool.forms(rank)) * self.channels
        return self.pieces.new_full((self.layout.num_rows(rank), width), value)


class _Sums(_Tiled):
    """From the pieces to the summed forms of ``plan.out_rank``."""

    def forward(self) -> Tensor:
        plan, total = self.plan, self._filled(self.plan.out_rank, 0)
        targets = self._by_size(plan.pool, {plan.out_rank: total})
        for group, tile, preactivation in self._preactivations():
            tile.pool_into(plan.pool, plan.out_rank, self.act(preactivation), targets[group])
        return total

    def backward(self, grad: Tensor) -> Tensor:
        plan = self.plan
        upstream = self._by_size(plan.pool, {plan.out_rank: grad.contiguous()})
        return self._piece_grads(
            lambda group, tile, _: tile.broadcast(plan.pool, plan.out_rank, upstream[group])
        )


class Maxima(_Tiled):
    """From the pieces to the maxima of every rank up to ``plan.pool.max_rank``."""

    def forward(self) -> list[Tensor]:
        maxima = [self._filled(rank, -inf) for rank in range(self.plan.pool.max_rank + 1)]
        targets = self._levels(maxima)
        for group, tile, preactivation in self._preactivations():
            hidden = self.act(preactivation)
            for form, best in _windows(tile, targets[group]):
                torch.maximum(
                    best, _reduce(torch.amax, form, diagonal(hidden, form.pattern)), out=best
                )
        return maxima

    def backward(self, outputs: Sequence[Tensor], grads: Sequence[Tensor]) -> Tensor:
        bars = self._levels([lowest_tie(output) for output in outputs])

        def winners(group: int, tile: Tile, hidden: Tensor) -> Iterator[Tensor]:
            for form, bar in _windows(tile, bars[group]):
                yield diagonal(hidden, form.pattern) >= bar

        # Entries in several tiles may tie, so counting them takes a pass of its own.
        ties = [torch.zeros_like(output) for output in outputs]
        counts = self._levels(ties)
        for group, tile, preactivation in self._preactivations():
            masks = winners(group, tile, self.act(preactivation))
            for (form, count), mask in zip(_windows(tile, counts[group]), masks, strict=True):
                count += _reduce(torch.sum, form, mask)
        shares = self._levels([(g / tie).contiguous() for g, tie in zip(grads, ties, strict=True)])

        def hidden_grad(group: int, tile: Tile, hidden: Tensor) -> Tensor:
            total, masks = torch.zeros_like(hidden), winners(group, tile, hidden)
            for (form, share), mask in zip(_windows(tile, shares[group]), masks, strict=True):
                diagonal(total, form.pattern).addcmul_(share, mask)
            return total

        return self._piece_grads(hidden_grad)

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
