"""A sum over the tuples whose pairs all lie in a support. They are listed a few at a time."""

from collections.abc import Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor

from pyg_univgnn.algebra.local import LocalStep
from pyg_univgnn.algebra.pricing import INDEX_BYTES, Pricer
from pyg_univgnn.backends.reference.support import expand
from pyg_univgnn.data.support import Support

ENTRIES = 2**20
"""Tuples times channels, at one time."""

SLOWNESS = 16
"""Finding a tuple's rows takes as long as this many entries of work."""

Tuples = dict[str, Tensor]
"""By letter, each tuple's node. By two letters, the row of that pair."""


def run(step: LocalStep, support: Support, operands: Sequence[Tensor]) -> Tensor:
    width, keys = operands[0].size(1), support.keys(support.index)
    out = operands[0].new_zeros(support.num_rows(len(step.output)), width)
    named = [step.output, *(each.letters for each in step.terms)]
    links = [each for each in dict.fromkeys(named) if len(each) == 2]

    def extend(tuples: Tuples) -> Iterator[Tuples]:
        link = next((each for each in links if (each[0] in tuples) != (each[1] in tuples)), None)
        if link is None:
            yield tuples
            return
        old, new = list(link if link[0] in tuples else link[::-1])
        ranges = support.starts[tuples[old]], support.lengths[tuples[old]]
        for place, rows in expand(*ranges, tuples_at_once(width)):
            longer = {name: each[place] for name, each in tuples.items()}
            longer[new] = support.index[1][rows]
            longer[link] = rows if link[0] == old else support.transposed[rows]
            for pair in links:
                if pair not in longer and pair[0] in longer and pair[1] in longer:
                    index = torch.stack([longer[pair[0]], longer[pair[1]]])
                    longer[pair], inside = support.locate(index, keys)
                    kept = inside.nonzero().squeeze(1)
                    longer = {name: each[kept] for name, each in longer.items()}
            yield from extend(longer)

    for tuples in extend({step.output[0]: torch.arange(support.num_rows(1), device=out.device)}):
        terms = zip(operands, step.terms, strict=True)
        factors = (values.index_select(0, tuples[term.letters]) for values, term in terms)
        out.index_add_(0, tuples[step.output], reduce(torch.mul, factors))
    return out


def price(pricer: Pricer, step: LocalStep, channels: int) -> tuple[int, int]:
    """The bytes of scratch memory, and the work."""
    letters, census = len(step.letters), pricer.census
    tuples = min(census.rows(letters), tuples_at_once(channels) + census.largest)
    ids = (letters + len(step.terms) + 4) * letters * tuples + census.rows(2)
    work = census.rows(letters) * (channels + SLOWNESS) * len(step.terms)
    return INDEX_BYTES * ids + pricer.bytes(3 * tuples * channels), work


def tuples_at_once(channels: int) -> int:
    return max(ENTRIES // (channels + SLOWNESS), 1)
