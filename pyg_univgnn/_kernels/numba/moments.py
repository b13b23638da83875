"""Standard scores of a group of vectors, and their gradient, inside a compiled loop."""

from pyg_univgnn._kernels.numba.lanes import (
    Lanes,
    Memory,
    fill,
    first_lanes,
    inner,
    load,
    root,
    store,
    sum_of_lanes,
)

Group = tuple[int, int, int, int, int]
"""The vectors that share a mean and a variance: ``(first, runs, length, step, width)``.

There are ``runs * length`` of them, ``step`` floats apart from the float ``first`` on. If ``width``
is 0, each lane has moments of its own, as in a graph's norm. Otherwise the first ``width`` floats
share them, as in a row's norm, and the rest are padding.
"""


@inner
def _mean(total: Lanes, group: Group) -> Lanes:
    _, runs, length, _, width = group
    return (sum_of_lanes(total) if width else total) * (fill(1) / fill(width or runs * length))


@inner
def _means(a: Memory, b: Memory, group: Group, shift: Lanes) -> tuple[Lanes, Lanes]:
    """Return the means of ``a - shift`` and of ``(a - shift) * (b - shift)``."""
    first, runs, length, step, width = group
    # Short sums round less, so each run is summed first, and then each block of `length` runs.
    total = products = block = block_of_products = fill(0)
    for run in range(runs):
        part = part_of_products = fill(0)
        for place in range(run * length, (run + 1) * length):
            left = load(a, first + place * step) - shift
            right = load(b, first + place * step) - shift
            if width:
                left = first_lanes(left, width - place * step)
                right = first_lanes(right, width - place * step)
            part, part_of_products = part + left, part_of_products + left * right
        block, block_of_products = block + part, block_of_products + part_of_products
        if runs > length and (run + 1) % length == 0:
            total, products = total + block, products + block_of_products
            block = block_of_products = fill(0)
    return _mean(total + block, group), _mean(products + block_of_products, group)


@inner
def moments(values: Memory, group: Group, eps: float) -> tuple[Lanes, Lanes]:
    """Return the mean, and the scale ``1 / sqrt(variance + eps)``."""
    mean = _means(values, values, group, fill(0))[0]
    return mean, fill(1) / root(_means(values, values, group, mean)[1] + fill(eps))


@inner
def write_scores(out: Memory, values: Memory, group: Group, mean: Lanes, scale: Lanes) -> None:
    first, runs, length, step, _ = group
    for place in range(runs * length):
        entry = first + place * step
        store(out, entry, (load(values, entry) - mean) * scale)


@inner
def pull_scores_back(out: Memory, grad: Memory, scores: Memory, group: Group, scale: Lanes) -> None:
    """Write the gradient of the values, given ``grad``, which is that of their scores."""
    first, runs, length, step, _ = group
    shift, stretch = _means(grad, scores, group, fill(0))
    for place in range(runs * length):
        entry = first + place * step
        store(out, entry, (load(grad, entry) - shift - load(scores, entry) * stretch) * scale)
