"""A formula for the memory and the work of a call, which the sizes of a batch turn into a cost."""

from dataclasses import dataclass
from functools import lru_cache
from math import ceil
from operator import index

Term = tuple[int | str, int, int, int, int]
"""The arguments of one ``Footprint``, in order."""


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Footprint:
    """What some steps need, in numbers for each row of a batch. Modules state it in ``footprint``.

    ``a + b`` is one step after the other, and ``3 * a`` is three such steps. Steps reuse their
    scratch memory, so a sum has the larger ``scratch`` for each kind of row. All else adds up.

    Args:
        per: The kind of row. An order counts graphs (0), nodes (1), pairs (2), triples (3) and so
            on, and on a local tensor only the connected ones, or at order 3 the steps of a product:
            for each pair, the length of the shorter of its two rows. ``"edges"`` counts the edges,
            ``"3-walks"`` the walks of up to 3 edges, and ``"edge_triples"`` the triples that
            :func:`edge_product` visits.
        held: Numbers that stay until the call ends, such as its output.
        saved: Further numbers that are needed if a backward pass can follow.
        scratch: Numbers that the step frees before the next one begins.
        work: As in :class:`Cost`.

    >>> layer = Footprint(2, saved=64, scratch=96) + Footprint(3, work=16)
    >>> 4 * layer + Footprint(2, scratch=32)
    Footprint(2, saved=256, scratch=96) + Footprint(3, work=64)
    """

    terms: tuple[Term, ...]
    """One for each step. Modules add footprints in every call, so these are merged only later."""

    def __init__(
        self,
        per: int | str = 0,
        *,
        held: float = 0,
        saved: float = 0,
        scratch: float = 0,
        work: float = 0,
    ) -> None:
        if not (_is_name(per) if isinstance(per, str) else per >= 0):
            raise ValueError(
                f"per is {per!r}, expected an order, 'edges', 'edge_triples' or 'k-walks'"
            )
        # Under torch.compile, index() turns a symbolic width into a plain number.
        numbers = index(ceil(held)), index(ceil(saved)), index(ceil(scratch)), index(ceil(work))
        term = per if isinstance(per, str) else index(per), *numbers
        object.__setattr__(self, "terms", (term,) if any(numbers) else ())

    def __add__(self, other: "Footprint") -> "Footprint":
        if not isinstance(other, Footprint):
            return NotImplemented
        return from_terms(self.terms + other.terms)

    def __mul__(self, count: int) -> "Footprint":
        count = index(count)
        terms = [
            (per, count * held, count * saved, scratch, count * work)
            for per, held, saved, scratch, work in self.terms
        ]
        return from_terms(tuple(terms) if count else ())

    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Footprint) and merged(self.terms) == merged(other.terms)

    def __hash__(self) -> int:
        return hash(merged(self.terms))

    def __repr__(self) -> str:
        calls = []
        for per, *numbers in merged(self.terms):
            named = zip(("held", "saved", "scratch", "work"), numbers, strict=True)
            calls.append(", ".join([repr(per), *(f"{name}={n}" for name, n in named if n)]))
        return f"Footprint({') + Footprint('.join(calls)})"


@lru_cache(maxsize=4096)
def merged(terms: tuple[Term, ...]) -> tuple[Term, ...]:
    """Return one term for each kind of row."""
    totals = []
    for per in sorted({term[0] for term in terms}, key=str):
        _, held, saved, scratch, work = zip(*(t for t in terms if t[0] == per), strict=True)
        totals.append((per, sum(held), sum(saved), max(scratch), sum(work)))
    return tuple(totals)


def from_terms(terms: tuple[Term, ...]) -> Footprint:
    """Return the footprint that has these ``terms``."""
    footprint = object.__new__(Footprint)
    object.__setattr__(footprint, "terms", terms)
    return footprint


def _is_name(per: str) -> bool:
    return per in ("edges", "edge_triples") or (per.endswith("-walks") and per[:-6].isdigit())
