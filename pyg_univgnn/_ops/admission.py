"""Compare a call's footprint with the size limit, before anything is allocated for it.

Eager code checks at once. Traced code does not know the graphs yet, so it records the operator
``admit`` or ``admit_local``, which checks when the program runs. Each returns a table that the
later steps read, so that no compiler can drop the check or move a step before it.
"""

from ast import literal_eval
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyg_univgnn._algebra.cost import Census, Cost, Reach
from pyg_univgnn._algebra.footprint import Footprint, Term, from_terms, merged
from pyg_univgnn._algebra.limits import check_cost
from pyg_univgnn._batch.graphs import Edges, Graphs, Numbering
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._batch.memory import gauge_of
from pyg_univgnn._batch.support import Support
from pyg_univgnn._batch.tracing import constant, is_traced, register
from pyg_univgnn._batch.walks import count_walks
from pyg_univgnn._migrate.requests import upgrade_request

TABLE_BYTES = 32
"""The bytes of index tables for each row for which a request's ``footprint`` has memory."""

LEAST_DEGREE = 4
"""A dense graph counts as having this many edges a node, so its size alone mostly tells a cost."""


class Request(NamedTuple):
    """All that a call's cost depends on, except for the graphs."""

    footprint: Footprint
    itemsize: int = 4
    """The bytes of one number."""
    grad: bool = False
    """Whether a backward pass can follow."""
    copies: int = 1
    """How often the graphs are repeated, which is once for each signal in ``x``."""
    per_channel: Footprint = Footprint()
    """What each of ``channels`` adds. An operator's width may be a symbol in traced code."""
    channels: int = 0

    def cost(self, census: Census, edges: Tensor | None = None) -> Cost:
        """Return the cost on these graphs, with a margin of a half for the allocator's waste."""
        census, itemsize = census.times(self.copies), max(self.itemsize, 4)  # Sums are widened.
        size, work = 0, 0
        terms = self.footprint.terms, self.per_channel.terms
        for per, held, stored, entries in _per_row(*terms, self.channels, self.grad, itemsize):
            rows = census.rows(per) if isinstance(per, int) else self._count(per, census, edges)
            work += rows * entries
            if per == 0:  # Empty graphs share one row, except in an output.
                size += census.merged * held
            elif isinstance(per, str) and per.endswith("walks"):
                rows = min(rows, census.rows(2))  # They are listed so many at a time.
            size += rows * stored
        return Cost(3 * size // 2, work)

    def _count(self, per: str, census: Census, edges: Tensor | None) -> int:
        """Return how many rows there are of a kind that depends on the edges."""
        if per == "edge_triples":
            return census.edge_triples if isinstance(census, Reach) else census.rows(3)
        count = 0 if edges is None else self.copies * edges.size(1)
        if per == "edges":
            least = 0 if isinstance(census, Reach) else LEAST_DEGREE * census.rows(1)
            return max(count, least)
        steps = int(per.removesuffix("-walks"))
        if edges is None or not count or steps == 1:
            return count
        return self.copies * count_walks(edges, census.rows(1) // self.copies, steps)

    def check(
        self, what: object, census: Census, device: torch.device, edges: Tensor | None = None
    ) -> None:
        """Raise an error that names ``what``, if the cost is past a limit."""
        is_stored = isinstance(census, Reach) and census.exact
        taken = TABLE_BYTES * census.rows(2) if is_stored else 0
        cost = self.cost(census, edges)
        check_cost(cost, what, census.times(self.copies), gauge=gauge_of(device), held=taken)

    def as_arguments(self, what: object) -> tuple[int, str, str]:
        """Return the last three arguments of a registered operator."""
        name = what if isinstance(what, str) else type(what).__name__
        fields = self.footprint.terms, self.itemsize, self.grad, self.copies, self.per_channel.terms
        return self.channels, name, _text(*fields)


@lru_cache(maxsize=4096)
def _per_row(
    once: tuple[Term, ...], per_channel: tuple[Term, ...], channels: int, grad: bool, itemsize: int
) -> list[tuple[int | str, int, int, int]]:
    """Return for each kind of row: the bytes that are held, all that are stored, and the work."""
    totals = []
    for terms, scale, tables in (once, 1, TABLE_BYTES), (per_channel, channels, 0):
        for per, held, saved, scratch, work in merged(terms):
            numbers = held + scratch + (saved if grad else 0)
            stored = scale * numbers * itemsize + tables if numbers else 0
            totals.append((per, scale * held * itemsize, stored, scale * work))
    return totals


def planned(formula: Callable[..., Footprint]) -> Callable[..., Footprint]:
    """Cache a formula that plans from plain values, and keep the compiler from tracing it."""
    terms = constant(lambda *options: merged(formula(*options).terms))
    return lambda *options: from_terms(terms(*options))


@constant
def _text(*fields: object) -> str:
    return repr(fields)


@lru_cache(maxsize=1024)
def read_request(channels: int | None, what: str, text: str) -> tuple[Request, str]:
    """Return the request and the name that :meth:`Request.as_arguments` wrote into a program."""
    terms, itemsize, grad, copies, channel_terms = upgrade_request(literal_eval(text))
    footprint, per_channel = from_terms(terms), from_terms(channel_terms)
    return Request(footprint, itemsize, grad, copies, per_channel, channels or 0), what


def name_of(layer: Any) -> object:
    """Return what an error calls a layer. A traced program keeps only the name of its class."""
    return layer if is_traced() else layer._name()


def admit(request: Request, what: object, graphs: Graphs, edges: Edges | None = None) -> Graphs:
    """Return the graphs to go on with, if a call on all their tuples is within the limits."""
    index = None if edges is None else edges.index
    if not is_traced():
        census = graphs.layout.census.in_graphs(graphs.batch_size)
        request.check(what, census, graphs.device, index)
        return graphs
    key = _admit(graphs.key, graphs.batch, graphs.batch_size, index, *request.as_arguments(what))
    return Graphs(Numbering(key, *graphs.numbering[1:]), graphs.merged)


def admit_local(request: Request, what: object, graphs: Graphs, support: Support) -> Support:
    """Return the support to go on with, if a call on its pairs is within the limits."""
    if not is_traced():
        request.check(what, support.reach.in_graphs(graphs.batch_size), graphs.device)
        return support
    tables = support.pairs, support.nodes, graphs.batch_size, support.hops
    nodes = _admit_local(*tables, *request.as_arguments(what))
    return Support(support.pairs, nodes, support.hops, support.max_degree)


def _run(sizes: Tensor, batch: Tensor, batch_size: int, edges: Tensor | None, *rest: Any) -> Tensor:
    (request, what), census = read_request(*rest), Layout.of(sizes, batch.device).census
    request.check(what, census.in_graphs(batch_size), batch.device, edges)
    return sizes.clone()


def _run_local(pairs: Tensor, nodes: Tensor, graphs: int, hops: int, *rest: Any) -> Tensor:
    (request, what), reach = read_request(*rest), Support(pairs, nodes, hops).reach
    request.check(what, reach.in_graphs(graphs), nodes.device)
    return nodes.clone()


_admit = register(
    "admit(Tensor sizes, Tensor batch, SymInt batch_size, Tensor? edges, SymInt? channels, "
    "str what, str request) -> Tensor",
    _run,
    lambda sizes, *_: sizes.new_empty(sizes.shape),
)
_admit_local = register(
    "admit_local(Tensor pairs, Tensor nodes, SymInt graphs, int hops, SymInt? channels, "
    "str what, str request) -> Tensor",
    _run_local,
    lambda pairs, nodes, *_: nodes.new_empty(nodes.shape),
)
