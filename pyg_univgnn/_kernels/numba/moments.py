"""Standard scores of a group of vectors, and their gradient, inside a compiled loop."""

from typing import Any

from pyg_univgnn._kernels.numba.lanes import (
    fill,
    first_lanes,
    inner,
    load,
    root,
    store,
    sum_of_lanes,
)

Group = tuple[int, int, int, int, int]
"""Its first float, its runs, their vectors, the floats between those, and a width.

Lanes are separate if that is 0. Otherwise they are pooled, and those past it are padding.
Each run is summed first, and then as many runs as one has vectors, since short sums round less.
"""


@inner
def _mean(total: Any, group: Group) -> Any:
    _, runs, length, _, width = group
    return (sum_of_lanes(total) if width else total) * (fill(1) / fill(width or runs * length))


@inner
def _means(a: Any, b: Any, group: Group, shift: Any) -> tuple[Any, Any]:
    """Of a and of a b, after ``shift`` is taken from each."""
    first, runs, length, step, width = group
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
def moments(values: Any, group: Group, eps: float) -> tuple[Any, Any]:
    """The mean, and one over the root of the variance plus ``eps``."""
    mean = _means(values, values, group, fill(0))[0]
    return mean, fill(1) / root(_means(values, values, group, mean)[1] + fill(eps))


@inner
def write_scores(out: Any, values: Any, group: Group, mean: Any, scale: Any) -> None:
    first, runs, length, step, _ = group
    for place in range(runs * length):
        entry = first + place * step
        store(out, entry, (load(values, entry) - mean) * scale)


@inner
def pull_scores_back(out: Any, grad: Any, scores: Any, group: Group, scale: Any) -> None:
    first, runs, length, step, _ = group
    shift, stretch = _means(grad, scores, group, fill(0))
    for place in range(runs * length):
        entry = first + place * step
        store(out, entry, (load(grad, entry) - shift - load(scores, entry) * stretch) * scale)
