"""A case, and the bounds that its figures should meet."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from benchmarks.measure import Contenders

Formula = Callable[[Mapping[str, float]], float]


class Target(NamedTuple):
    """A figure and its bound, from each contender's seconds in one round or from its peak MB."""

    text: str
    quantity: Literal["time", "memory"]
    figure: Formula
    relation: Literal["at most", "at least"]
    bound: Formula
    device: str | None = None
    """The only type of device on which it counts."""


class Case(NamedTuple):
    title: str
    build: Callable[[], Contenders]
    targets: Sequence[Target] = ()


def at_most(times: float, *others: str) -> Target:
    def figure(seconds: Mapping[str, float]) -> float:
        return seconds["ours"] / sum(seconds[name] for name in others)

    return Target(f"ours / {' + '.join(others)}", "time", figure, "at most", lambda _: times)


def faster(times: float, other: str) -> Target:
    return ratio(other, "ours", "time", "at least", times)._replace(text=f"{other} / ours")


def under(megabytes: float, name: str = "ours") -> Target:
    return Target(f"peak MB, {name}", "memory", lambda mb: mb[name], "at most", lambda _: megabytes)


def ratio(top: str, bottom: str, quantity: str, relation: str, bound: float) -> Target:
    text = f"{top} / {bottom}, {quantity}"
    return Target(text, quantity, lambda each: each[top] / each[bottom], relation, lambda _: bound)
