"""Check the options that users pass. Each check names the option in its error."""

import operator
from collections.abc import Collection
from typing import Any

LAZY = -1
"""As in PyG, a number of channels that is taken from the first input or from saved weights."""

MAX_DEGREE = 16
"""By default, a node of a higher degree is a hub. Molecules and most meshes have none."""

NOT_BIPARTITE = "only WithPairs and KroneckerConv take a bipartite graph, with x=(sources, targets)"


def check_count(name: str, value: Any, minimum: int = 0) -> int:
    """Return ``value`` as an ``int`` of at least ``minimum``."""
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}, expected an integer") from None
    if count < minimum:
        raise ValueError(f"{name} is {count}, expected at least {minimum}")
    return count


def check_max_degree(value: Any) -> int | None:
    """Return ``value`` as the degree above which a node is a hub, or as None if no node is."""
    return None if value is None else check_count("max_degree", value, 1)


def resolve_max_degree(value: Any, scores_links: bool) -> int | None:
    """Return what :func:`check_max_degree` does, or for ``"auto"`` the default.

    Links get no cap, since it would hide from a query the paths of three edges through a hub.
    """
    if isinstance(value, str) and value == "auto":
        return None if scores_links else MAX_DEGREE
    return check_max_degree(value)


def check_number(name: str, value: Any) -> float:
    """Return ``value`` as a Python number."""
    number = value.item() if hasattr(value, "item") else value
    if not isinstance(number, int | float):
        raise TypeError(f"{name} is {value!r}, expected a number")
    return number


def check_dropout(value: Any) -> float:
    """Return ``value`` as a probability."""
    if not 0 <= (number := check_number("dropout", value)) <= 1:
        raise ValueError(f"dropout is {number}, expected a probability from 0 to 1")
    # Zero becomes an int, since with dynamic=True a float makes torch.compile start over once.
    return number or 0


def check_positive(name: str, value: Any) -> float:
    """Return ``value`` as a number above 0."""
    if not (number := check_number(name, value)) > 0:
        raise ValueError(f"{name} is {number}, expected a number above 0")
    return number


def check_channels(name: str, value: Any, minimum: int) -> int:
    """Return ``value`` as a width of at least ``minimum``, or as ``LAZY``."""
    count = check_count(name, value, LAZY)
    return count if count == LAZY else check_count(name, count, minimum)


def check_in_channels(value: Any, takes_two_sides: bool = False) -> int:
    """Return the width of the node features, given it or PyG's pair for sources and targets."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        return check_channels("in_channels", value, 0)
    sources, targets = (check_channels("in_channels", width, 0) for width in value)
    if LAZY in (sources, targets):
        return LAZY if takes_two_sides else max(sources, targets)
    if sources != targets and not takes_two_sides:
        raise ValueError(f"in_channels is {value}, expected one width: {NOT_BIPARTITE}")
    return joint_width(sources, targets)


def joint_width(sources: int, targets: int) -> int:
    """Return the channels of a bipartite graph's nodes, whose sides share them if they can."""
    return sources if sources == targets else sources + targets


def check_known(**widths: int | None) -> None:
    """Raise an error if any of these widths is still ``LAZY``."""
    for name, width in widths.items():
        if width == LAZY:
            raise ValueError(f"{name} is still {LAZY}; call the module once, or give its width")


def check_choice(name: str, value: str, choices: Collection[str]) -> str:
    """Return ``value`` if it is one of ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}, expected one of {', '.join(map(repr, choices))}")
    return value
