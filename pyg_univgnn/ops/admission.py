"""Price a call and compare it with the size limit, in traced code too."""

from ast import literal_eval
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from pyg_univgnn.algebra.cost import Census, Cost
from pyg_univgnn.algebra.limits import check_cost
from pyg_univgnn.algebra.pricing import Pricer, Usage
from pyg_univgnn.data.graphs import Edges, Graphs, Numbering
from pyg_univgnn.data.layout import Layout
from pyg_univgnn.data.tables import table
from pyg_univgnn.data.tracing import Function, constant, is_traced, register
from pyg_univgnn.data.walks import count_walks

Price = tuple[Any, ...]
"""The name of a :func:`priced` function, and its arguments after the ``Pricer``."""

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
    """Of the graphs: one for each signal."""
    channels: int | None = None
    """A last argument, which traced code may know only as a symbol."""

    def cost(self, census: Census, device: str, edges: Tensor | None = None) -> Cost:
        def walks(steps: int) -> int:
            return 0 if edges is None else self.copies * count_walks(edges, census.rows(1), steps)

        num_edges = 0 if edges is None else self.copies * edges.size(1)
        facts = self.itemsize, self.grad, self.input_grad, False, device, num_edges, walks
        pricer = Pricer(census.times(self.copies), *facts)
        price = self.price if self.channels is None else (*self.price, self.channels)
        return pricer.cost(price_of(pricer, price), self.deep)


def admit(request: Request, what: object, graphs: Graphs, edges: Edges | None = None) -> Graphs:
    """The graphs to go on with. In traced code, whatever uses them waits for the check."""
    if not is_traced():
        cost, census = _cost(edges or graphs, request)
        check_cost(cost, what, census)
        return graphs
    name = what if isinstance(what, str) else type(what).__name__
    index = None if edges is None else edges.index
    text = _text(*request[:-1])
    key = _admit(graphs.key, graphs.batch, graphs.batch_size, index, request.channels, name, text)
    return Graphs(Numbering(key, *graphs.numbering[1:]), graphs.merged)


@table
def _cost(owner: Graphs | Edges, request: Request) -> tuple[Cost, Census]:
    graphs, index = (owner.graphs, owner.index) if isinstance(owner, Edges) else (owner, None)
    census = graphs.census
    return request.cost(census, graphs.device.type, index), census.times(request.copies)


@constant
def _text(*fields: Any) -> str:
    return repr(fields)


def _run(sizes: Tensor, batch: Tensor, batch_size: int, edges: Tensor | None, *rest: Any) -> Tensor:
    channels, what, text = rest
    request = Request._make([*literal_eval(text), channels])
    census = Census(Layout.of(sizes, batch.device).groups, merged=batch_size - len(sizes))
    check_cost(request.cost(census, batch.device.type, edges), what, census.times(request.copies))
    return sizes.clone()


_admit = register(
    "admit(Tensor sizes, Tensor batch, SymInt batch_size, Tensor? edges, SymInt? channels, "
    "str what, str request) -> Tensor",
    _run,
    lambda sizes, *_: sizes.new_empty(sizes.shape),
)
