"""Refuse a call that is too large, before anything is allocated for it.

The default limit on memory is what is left at the time of the call. Asking the system takes longer
than a small layer does, so calls far below the limit use a recent answer, or none.
"""

from contextlib import AbstractContextManager, ExitStack
from functools import lru_cache
from inspect import unwrap
from math import inf
from time import monotonic

from pyg_univgnn._algebra.cost import Census, Cost, format_bytes, format_count
from pyg_univgnn._algebra.host import Gauge, host_rooms, reusable_bytes
from pyg_univgnn._algebra.options import check_positive

SMALL = 2**24
"""The system is not asked about a call that needs fewer bytes than this."""

_limits = {"memory": 0.0, "work": 2e11}  # With a memory of 0, the gauges decide.
_admitted: dict[str, int] = {}  # The highest estimate that has passed each bound on memory.


def set_limits(
    *, memory: float | None = None, work: float | None = None
) -> AbstractContextManager[object]:
    """Set the largest :class:`Cost` that one layer accepts, for the whole process.

    In a ``with`` statement, the earlier limits return at its end.

    Args:
        memory: In bytes; at first, what the process or the device has left. ``math.inf`` is no
            limit, and ``None`` no change.
        work: In tensor entries; 2e11 at first.

    >>> with set_limits(memory=64e9):
    ...     pass  # A forward and a backward pass.
    """
    requested = {"memory": memory, "work": work}
    changes = {name: check_positive(name, to) for name, to in requested.items() if to is not None}
    restore = ExitStack()
    restore.callback(_limits.update, {name: _limits[name] for name in changes})
    _limits.update(changes)
    return restore


def is_far_below_limits(cost: Cost, gauge: Gauge = host_rooms) -> bool:
    """Return whether a cost would fit twice over, going by a recent reading of the gauge."""
    if not (limit := _limits["memory"]) and cost.memory >= SMALL:
        limit = _recent_room(gauge, int(cost.memory).bit_length(), monotonic() // 0.1)
    return 2 * cost.memory <= (limit or 2 * SMALL) and cost.work <= _limits["work"]


@lru_cache(maxsize=64)
def _recent_room(gauge: Gauge, magnitude: int, moment: float) -> float:
    """Return the least room. Calls of about one size share a reading for a tenth of a second."""
    return min((room for _, room in gauge()), default=inf)


def check_cost(
    cost: Cost,
    what: object,
    census: Census | None = None,
    advice: str = "",
    gauge: Gauge = host_rooms,
    held: int = 0,
) -> None:
    """Raise an error if ``what`` costs too much, on the graphs of ``census`` if there are any.

    ``gauge`` is that of the device it runs on, and ``held`` bytes of its cost are taken already.
    """
    if is_far_below_limits(cost, gauge):
        return
    bounds = {"from set_limits": _limits["memory"]} if _limits["memory"] else _bounds(gauge, held)
    memory, source = min(((limit, source) for source, limit in bounds.items()), default=(inf, ""))
    excess = {"memory": f"{format_bytes(memory)} ({source})"} if cost.memory > memory else {}
    excess |= {"work": format_count(_limits["work"])} if cost.work > _limits["work"] else {}
    if not excess:
        _admitted.update({bound: max(cost.memory, _admitted.get(bound, 0)) for bound in bounds})
        return
    passed = " and ".join(f"{name} is {limit}" for name, limit in excess.items())
    ways = () if census is None else census.ways_to_shrink()
    fixes = [advice or (census or Census).CHEAPER_LAYER, *ways]
    raise ValueError(
        f"{what}{'' if census is None else f' on {census}'} needs about {cost}, but the limit on "
        f"{passed}. You can {'; '.join(fixes)}; or raise the limit with "
        f"pyg_univgnn.set_limits({', '.join(f'{name}=...' for name in excess)})"
    )


def _bounds(gauge: Gauge, held: int) -> dict[str, float]:
    """Return the limit that each bound on memory sets now, by its description.

    A first step leaves tables, threads and an optimiser's state behind. So an estimate that has
    passed may use up its margin, a third of it, before it is refused. If the allocator does not
    tell what it keeps for reuse, that may be all of the step's memory, and such an estimate always
    passes.
    """
    reusable = reusable_bytes() if unwrap(gauge) is host_rooms else 0
    stretch, known = (inf, held) if reusable is None else (1.5, held + reusable)
    rooms = {f"what is left of {source}": max(room + known, SMALL) for source, room in gauge()}
    return {s: max(room, min(_admitted.get(s, 0), stretch * room)) for s, room in rooms.items()}
