"""Price a call and compare it with the size limit, in traced code too."""

from ast import literal_eval
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyg_univgnn._algebra.cost import Census, Cost, Reach
from pyg_univgnn._algebra.limits import check_cost, is_far_below_limits
from pyg_univgnn._algebra.pricing import INDEX_BYTES, ROW_TABLES, Pricer, Usage
from pyg_univgnn._batch.graphs import Edges, Graphs, Numbering
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._batch.memory import gauge_of
from pyg_univgnn._batch.support import Support
from pyg_univgnn._batch.tracing import Function, constant, is_traced, register
from pyg_univgnn._batch.walks import count_walks
from pyg_univgnn._kernels import choose, selected

Price = tuple[Any, ...]
"""The name of a :func:`priced` function, and its arguments after the ``Pricer``."""

Device = torch.device | str

_PRICES: dict[str, Callable[..., Usage]] = {}


def priced(price: Function) -> Function:
    """Let a :class:`Request` name this function of a ``Pricer`` and of plain values."""
    _PRICES[price.__name__] = price
    return price


def price_of(pricer: Pricer, price: Price) -> Usage:
    return _PRICES[price[0]](pricer, *price[1:])


class Request(NamedTuple):
    """All that a call's price depends on but the graphs. An exported program stores it as text."""

    price: Price
    itemsize: int
    grad: bool = False
    input_grad: bool = True
    deep: bool = False
    copies: int = 1
    """How often the graphs are repeated: once for each signal in ``x``."""
    channels: int | None = None
    """A last argument of the price. Unlike the others, it may be a symbol in traced code."""

    def cost(self, census: Census, device: str, edges: Tensor | None = None) -> Cost:
        """Of the graphs of ``census``, before they are copied."""
        if edges is None:
            return _cost(self, census, device, 0, lambda steps: 0)
        return _cost(
            self, census, device, edges.size(1), partial(count_walks, edges, census.rows(1))
        )

    def as_arguments(self, what: object) -> tuple[int | None, str, str]:
        """For a registered operator, with the name of ``what`` is priced."""
        return (
            self.channels,
            what if isinstance(what, str) else type(what).__name__,
            _text(*self[:-1]),
        )

    @classmethod
    def from_arguments(cls, channels: int | None, what: str, text: str) -> tuple["Request", str]:
        return cls._make([*literal_eval(text), channels]), what


def admit(request: Request, what: object, graphs: Graphs, edges: Edges | None = None) -> Graphs:
    """The graphs to go on with. In traced code, whatever uses them waits for the check."""
    index = None if edges is None else edges.index
    if not is_traced():
        _check(request, what, graphs.layout, graphs.batch_size, index)
        return graphs
    key = _admit(graphs.key, graphs.batch, graphs.batch_size, index, *request.as_arguments(what))
    return Graphs(Numbering(key, *graphs.numbering[1:]), graphs.merged)


def admit_local(request: Request, what: object, graphs: Graphs, support: Support) -> Support:
    """:func:`admit` for local pairs that are already found."""
    if not is_traced():
        check_reach(request, what, graphs.batch_size, 0, graphs.device, support.reach)
        return support
    given = support.pairs, support.nodes, graphs.batch_size, support.hops
    return Support(support.pairs, _admit_local(*given, *request.as_arguments(what)), support.hops)


def is_cheap(request: Request, device: Device, *sizes: int) -> bool:
    """Whatever the local pairs, given their longest row and the nodes, edges and graphs."""
    bound, search = _local_bounds(request, device, selected(), *map(int.bit_length, sizes))
    return is_far_below_limits(bound, gauge_of(device)) and is_far_below_limits(search)


def check_reach(
    request: Request, what: object, graphs: int, edges: int, device: Device, reach: Reach
) -> None:
    """The pairs of an exact ``reach`` are stored. For any other, the host is still searching."""
    if not is_cheap(request, device, reach.largest, reach.rows(1), edges, graphs):
        reach, stored = reach.in_graphs(graphs), INDEX_BYTES * ROW_TABLES * reach.rows(2)
        cost, search = _local_costs(request, reach, device, edges)
        check_cost(cost, what, reach, gauge=gauge_of(device), held=stored if reach.exact else 0)
        if not reach.exact:
            check_cost(search, f"the search for the pairs of {what}", reach, "use a smaller graph")


def _check(
    request: Request, what: object, layout: Layout, count: int, edges: Tensor | None
) -> None:
    """An exact price takes as long as a small layer, so it is for batches near a limit."""
    sizes = layout.census.largest, count, 0 if edges is None else edges.size(1)
    bound = _bound(request, layout.device, selected(), *map(int.bit_length, sizes))
    if not is_far_below_limits(bound, gauge := gauge_of(layout.sizes.device)):
        census = Census(layout.groups, merged=count - layout.num_rows(0))
        cost = request.cost(census, layout.device, edges)
        check_cost(cost, what, census.times(request.copies), gauge=gauge)


@lru_cache(maxsize=4096)
def _bound(request: Request, device: str, backend: str, *powers: int) -> Cost:
    """An upper bound: sizes are rounded up to powers of two, every graph is as large as the
    largest, and any sequence of edges counts as a walk.
    """
    nodes, count, edges = (2**power for power in powers)
    return _cost(
        request, Census([(nodes, count)]), device, edges, lambda steps: steps * edges**steps
    )


@lru_cache(maxsize=4096)
def _local_bounds(request: Request, device: Device, backend: str, *powers: int) -> tuple[Cost, ...]:
    length, nodes, edges, graphs = (2**power for power in powers)
    return _local_costs(request, Reach([(length, nodes)], 0, 0, graphs=graphs), device, edges)


def _local_costs(request: Request, reach: Reach, device: Device, edges: int) -> tuple[Cost, ...]:
    """That of the call, and that of the host's search. A device gets a staged copy and a mirror."""
    host, kind = Pricer(reach, 4, num_edges=edges), torch.device(device).type
    copies = Usage(scratch=3 * INDEX_BYTES * ROW_TABLES * reach.rows(2) * (kind != "cpu"))
    search = host.cost(choose("support", host).price(host) + copies)
    return _cost(request, reach, kind, edges, lambda steps: 0), search


def _cost(
    request: Request, census: Census, device: str, edges: int, walks: Callable[[int], int]
) -> Cost:
    price, itemsize, grad, input_grad, deep, copies, channels = request
    facts = itemsize, grad, input_grad, False, device, copies * edges, lambda t: copies * walks(t)
    pricer = Pricer(census.times(copies), *facts)
    return pricer.cost(price_of(pricer, price if channels is None else (*price, channels)), deep)


@constant
def _text(*fields: Any) -> str:
    return repr(fields)


def _run(sizes: Tensor, batch: Tensor, batch_size: int, edges: Tensor | None, *rest: Any) -> Tensor:
    _check(*Request.from_arguments(*rest), Layout.of(sizes, batch.device), batch_size, edges)
    return sizes.clone()


def _run_local(pairs: Tensor, nodes: Tensor, graphs: int, hops: int, *rest: Any) -> Tensor:
    reach = Support(pairs, nodes, hops).reach
    check_reach(*Request.from_arguments(*rest), graphs, 0, nodes.device, reach)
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
