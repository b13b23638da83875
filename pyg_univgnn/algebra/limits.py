"""Refuse work that is too large, before anything is allocated for it."""

from contextlib import AbstractContextManager, ExitStack

from pyg_univgnn.algebra.cost import Census, Cost, format_bytes, format_count
from pyg_univgnn.algebra.options import check_positive

_limits = {"memory": 16e9, "work": 2e11}


def set_limits(
    *, memory: float | None = None, work: float | None = None
) -> AbstractContextManager[object]:
    """Set the largest :class:`Cost` that one layer accepts, for the whole process.

    In a ``with`` statement, the earlier limits return at its end.

    Args:
        memory: In bytes; 16e9 at first. ``math.inf`` is no limit, and ``None`` no change.
        work: In tensor entries; 2e11 at first.

    >>> with set_limits(memory=64e9):
    ...     pass  # A forward and a backward pass.
    """
    given = {"memory": memory, "work": work}
    changes = {name: check_positive(name, to) for name, to in given.items() if to is not None}
    restore = ExitStack()
    restore.callback(_limits.update, {name: _limits[name] for name in changes})
    _limits.update(changes)
    return restore


def is_far_below_limits(cost: Cost) -> bool:
    """With room for a price that does not quite grow with every size."""
    return 2 * cost.memory <= _limits["memory"] and cost.work <= _limits["work"]


def check_cost(cost: Cost, what: object, census: Census | None = None, advice: str = "") -> None:
    """Raise an error if ``what`` costs too much, on the graphs of ``census`` if there are any."""
    if cost.memory <= _limits["memory"] and cost.work <= _limits["work"]:
        return
    excess = {name: limit for name, limit in _limits.items() if getattr(cost, name) > limit}
    formats = {"memory": format_bytes, "work": format_count}
    passed = " and ".join(f"{name} is {formats[name](limit)}" for name, limit in excess.items())
    ways = () if census is None else census.ways_to_shrink()
    fixes = [advice or (census or Census).CHEAPER_LAYER, *ways]
    raise ValueError(
        f"{what}{'' if census is None else f' on {census}'} needs about {cost}, but the limit on "
        f"{passed}. You can {'; '.join(fixes)}; or raise the limit with "
        f"pyg_univgnn.set_limits({', '.join(f'{name}=...' for name in excess)})"
    )
