"""Stream a hidden tensor: each tile is computed, pooled at once, and computed again going back.

The tensor is ``act`` of the sum of its pieces. The forms of one rank lie side by side in a matrix
``[rows, forms * channels]``, and a matrix that is absent has the shape ``[0, 0]``.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import inf, nan
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_univgnn._algebra.plan import HiddenPlan
from pyg_univgnn._algebra.pooling import Pooling, Route
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._kernels.pointwise import Activation, from_key, with_gradient
from pyg_univgnn._kernels.reference.maxima import lowest_tie
from pyg_univgnn._kernels.reference.padding import SizeClass, is_padding, size_classes
from pyg_univgnn._kernels.reference.routes import average, follow
from pyg_univgnn._kernels.reference.tiles import Blocks, Tile, diagonal, tiles


def run(
    plan: HiddenPlan, layout: Layout, act: str, mean: bool, lower: Tensor, pieces: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the sums of the rank below ``plan.out_rank``, and the sums or means of that rank.

    If that rank is 1, they are its sums and an absent matrix. ``lower`` holds more pieces, of the
    rank below ``plan.in_rank``, or is absent.
    """
    pieces, rank = _joined(plan, layout, lower, pieces), plan.out_rank
    sums = _filled(plan, layout, pieces, rank, 0)
    for part in _parts(plan, layout, from_key(act), pieces):
        with part.updating(plan.pool, {rank: sums}) as targets:
            for tile, preactivation in part.tiles():
                tile.pool_into(plan.pool, rank, part.activate(tile, preactivation, 0), targets)
    if rank == 1:
        return sums, sums.new_empty(0, 0)
    below = follow(plan.pool, layout, sums, rank, rank - 1)
    return below, average(plan.pool, layout, sums, rank) if mean else sums


def gradient(
    plan: HiddenPlan, layout: Layout, act: str, mean: bool, *tensors: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradients of ``lower`` and ``pieces``, from them and those of the two results."""
    (lower, pieces, grad, grad_top), rank = tensors, plan.out_rank
    if rank > 1:
        grad = follow(plan.pool, layout, grad, rank - 1, rank)
        grad += average(plan.pool, layout, grad_top, rank) if mean else grad_top
    pieces, grad = _joined(plan, layout, lower, pieces), grad.contiguous()
    total = pieces.new_zeros(pieces.shape)
    for part in _parts(plan, layout, from_key(act), pieces):
        part.pull_sums_back(grad, total)
    if not lower.size(1):
        return torch.empty_like(lower), total
    return follow(plan.broadcast, layout, total, plan.in_rank, plan.in_rank - 1), total


def maxima(plan: HiddenPlan, layout: Layout, act: Activation, pieces: Tensor) -> list[Tensor]:
    """Return the forms of every rank up to ``plan.pool.max_rank``, pooled by maxima."""
    outs = [_filled(plan, layout, pieces, rank, -inf) for rank in range(plan.pool.max_rank + 1)]
    for part in _parts(plan, layout, act, pieces):
        with part.updating(plan.pool, dict(enumerate(outs))) as targets:
            for tile, preactivation in part.tiles():
                hidden = part.activate(tile, preactivation, -inf)
                for form, best in _windows(tile, targets):
                    found = _reduce(torch.amax, form, diagonal(hidden, form.pattern))
                    torch.maximum(best, found, out=best)
    return outs


def maxima_gradient(
    plan: HiddenPlan, layout: Layout, act: Activation, pieces: Tensor, *by_rank: Sequence[Tensor]
) -> Tensor:
    """Return the gradient of the pieces, given the maxima and then their gradients."""
    bars, grads = dict(enumerate(map(lowest_tie, by_rank[0]))), dict(enumerate(by_rank[1]))
    total = pieces.new_zeros(pieces.shape)
    for part in _parts(plan, layout, act, pieces):
        part.pull_maxima_back(bars, grads, total)
    return total


class _Part(NamedTuple):
    """The hidden tensor of one size class. Dictionaries of matrices have a rank as their key."""

    plan: HiddenPlan
    layout: Layout
    act: Activation
    pieces: Tensor
    size: SizeClass

    def tiles(self) -> Iterator[tuple[Tile, Tensor]]:
        """Yield each tile, with its pre-activation ``[graphs, n, ..., n, C]``."""
        plan, _, _, pieces, size = self
        sources = self.read(plan.broadcast, {plan.in_rank: pieces})
        channels = plan.channels(pieces.size(1))
        for tile in tiles(size.n, size.count, plan.order, channels, pieces.device.type):
            yield tile, tile.broadcast(plan.broadcast, plan.in_rank, sources)

    def activate(self, tile: Tile, preactivation: Tensor, padding: float) -> Tensor:
        return self.mask(tile, self.act(preactivation), padding)

    def mask(self, tile: Tile, entries: Tensor, padding: float) -> Tensor:
        """Return a tile's entries, with this value at those that are padding."""
        if not self.size.is_padded:
            return entries
        return entries.masked_fill(tile.padding(is_padding(self.layout, self.size)), padding)

    def read(self, route: Route, matrices: dict[int, Tensor]) -> Blocks:
        """Return this size class's part of each form in the matrices."""
        return _split(route, [self.size.read(self.layout, x, rank) for rank, x in matrices.items()])

    @contextmanager
    def updating(self, route: Route, matrices: dict[int, Tensor]) -> Iterator[Blocks]:
        """Yield what :meth:`read` returns. Changes to it reach the matrices."""
        blocks = [self.size.read(self.layout, matrix, rank) for rank, matrix in matrices.items()]
        yield _split(route, blocks)
        for (rank, matrix), block in zip(matrices.items(), blocks, strict=True):
            if self.size.is_padded and rank:  # Any other block is a view.
                self.size.write(self.layout, matrix, block)

    def pull_back(self, tile_grad: Callable[[Tile, Tensor], Tensor], total: Tensor) -> None:
        """Add the pieces' gradient to ``total``. ``tile_grad`` gives that of activated entries."""
        route, rank = self.plan.broadcast, self.plan.in_rank
        with self.updating(route, {rank: total}) as targets:
            for tile, preactivation in self.tiles():
                hidden, through_act = with_gradient(self.act, preactivation)
                grad = self.mask(tile, through_act(tile_grad(tile, hidden)), 0)
                tile.pool_into(route, rank, grad, targets)

    def pull_sums_back(self, grad: Tensor, total: Tensor) -> None:
        route, rank = self.plan.pool, self.plan.out_rank
        upstream = self.read(route, {rank: grad})
        self.pull_back(lambda tile, _: tile.broadcast(route, rank, upstream), total)

    def pull_maxima_back(
        self, lowest_ties: dict[int, Tensor], grads: dict[int, Tensor], total: Tensor
    ) -> None:
        """Add the pieces' gradient to ``total``. Entries that tie share their maximum's equally."""
        bars, shares = self.read(self.plan.pool, lowest_ties), self.read(self.plan.pool, grads)

        def winners(tile: Tile, hidden: Tensor) -> Iterator[Tensor]:
            hidden = self.mask(tile, hidden, nan)  # NaN reaches no bar.
            for form, bar in _windows(tile, bars):
                yield diagonal(hidden, form.pattern) >= bar

        # Entries in several tiles may tie, so counting them takes a pass of its own.
        ties = {form: torch.zeros_like(bar) for form, bar in bars.items()}
        for tile, preactivation in self.tiles():
            masks = winners(tile, self.act(preactivation))
            for (form, count), mask in zip(_windows(tile, ties), masks, strict=True):
                count += _reduce(torch.sum, form, mask)
        shares = {form: torch.div(shares[form], tie, out=tie) for form, tie in ties.items()}

        def tile_grad(tile: Tile, hidden: Tensor) -> Tensor:
            grad, masks = torch.zeros_like(hidden), winners(tile, hidden)
            for (form, share), mask in zip(_windows(tile, shares), masks, strict=True):
                diagonal(grad, form.pattern).addcmul_(share, mask)
            return grad

        self.pull_back(tile_grad, total)


def _parts(plan: HiddenPlan, layout: Layout, act: Activation, pieces: Tensor) -> list[_Part]:
    channels, device = plan.channels(pieces.size(1)), pieces.device.type
    classes = size_classes(layout.census, plan.order, channels, device)
    return [_Part(plan, layout, act, pieces.detach(), size) for size in classes]


def _joined(plan: HiddenPlan, layout: Layout, lower: Tensor, pieces: Tensor) -> Tensor:
    """Return the pieces, with those of the rank below added into them."""
    if not lower.size(1):
        return pieces
    return follow(plan.broadcast, layout, lower, plan.in_rank - 1, plan.in_rank).add_(pieces)


def _filled(plan: HiddenPlan, layout: Layout, pieces: Tensor, rank: int, value: float) -> Tensor:
    """Return a matrix for the pooled forms of a rank."""
    width = len(plan.pool.forms(rank)) * plan.channels(pieces.size(1))
    return pieces.new_full((layout.num_rows(rank), width), value)


def _split(route: Route, blocks: Sequence[Tensor]) -> Blocks:
    parts: Blocks = {}
    for block in blocks:
        forms = route.forms(block.dim() - 2)
        parts.update(zip(forms, block.chunk(len(forms), -1), strict=True))
    return parts


def _windows(tile: Tile, blocks: Blocks) -> Iterator[tuple[Pooling, Tensor]]:
    """Yield the parts of the forms that a tile touches. Each pooled axis is there, of length 1."""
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
