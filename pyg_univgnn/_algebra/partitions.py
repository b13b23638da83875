"""Set partitions, written as restricted growth strings."""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from math import factorial, prod

Partition = tuple[int, ...]
"""Each position's block, with blocks numbered by first appearance."""


@cache
def partitions(length: int) -> tuple[Partition, ...]:
    """Return all Bell(``length``) partitions, sorted. This is the order of saved weights."""
    if length == 0:
        return ((),)
    return tuple(
        (*head, block) for head in partitions(length - 1) for block in range(num_blocks(head) + 1)
    )


def num_blocks(partition: Partition) -> int:
    return max(partition, default=-1) + 1


def renumber(labels: Iterable[int]) -> Partition:
    """Return the partition that groups positions with equal labels."""
    blocks: dict[int, int] = {}
    return tuple(blocks.setdefault(label, len(blocks)) for label in labels)


@cache
def moebius(length: int) -> tuple[tuple[int, int, int], ...]:
    """Return the non-zero values of the lattice's Möbius function, as ``(fine, coarse, mu)``.

    The first two are places in ``partitions(length)``. The orbit operator ``fine`` is the sum of
    ``mu`` times the diagram operator ``coarse``.
    """
    place = {partition: index for index, partition in enumerate(partitions(length))}
    return tuple(
        (
            index,
            place[tuple(merge[block] for block in fine)],
            prod((-1) ** (size - 1) * factorial(size - 1) for size in Counter(merge).values()),
        )
        for fine, index in place.items()
        for merge in partitions(num_blocks(fine))
    )
