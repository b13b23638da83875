"""Find a batch's local pairs, once, and refuse a call on too many before they are stored.

The search reports its progress, so that a hub or too many hops are refused while it is counting.
"""

from typing import Any

import torch
from torch import Tensor

from pyg_univgnn._algebra.cost import Reach
from pyg_univgnn._algebra.footprint import Footprint
from pyg_univgnn._algebra.limits import check_cost, is_far_below_limits
from pyg_univgnn._batch.graphs import Edges
from pyg_univgnn._batch.memory import gauge_of
from pyg_univgnn._batch.reading import supports_of
from pyg_univgnn._batch.support import Support, count_reach
from pyg_univgnn._batch.tables import Mirror, mirror_of
from pyg_univgnn._batch.tracing import is_traced, register
from pyg_univgnn._batch.transfer import HOST, upload
from pyg_univgnn._kernels import choose, faster
from pyg_univgnn._ops.admission import Request, read_request

TABLES = Request(Footprint(2, held=1))
"""The request of a call that only finds the pairs."""

_ON_HOST = torch.empty(0, dtype=torch.float32, device="cpu")
"""The search reads no numbers, so this stands in for them when its kernel is chosen."""


def find_support(request: Request, what: object, edges: Edges, hops: int) -> Support:
    """Return the pairs within ``hops``, if the call ``what`` on them is within the limits."""
    batch = edges.index, edges.graphs.num_rows(1), edges.graphs.batch_size, hops
    if is_traced():
        pairs, nodes = _support(*batch, *request.as_arguments(what))
        return Support(pairs, nodes, hops)
    return _find(edges.supports, *batch, request, what)


def search(
    edges: Mirror,
    num_nodes: int,
    graphs: int,
    hops: int,
    device: torch.device | str,
    request: Request,
    what: object,
) -> tuple[Tensor, Tensor]:
    """Return the two matrices of a ``Support``, on the host.

    On a device, each hop would have to wait for the sizes of the one before.
    """
    device, index = torch.device(device), upload(edges.ids, HOST)
    # The tables have 8 numbers a pair. Torch's operations, or sending them off, make copies.
    is_lean = device.type == "cpu" and faster("support", _ON_HOST)
    on_host = Request(Footprint(2, scratch=1 if is_lean else 16) + Footprint(1, scratch=16))

    def check(reach: Reach) -> None:
        request.check(what, reach.in_graphs(graphs), device, index)
        name = f"the search for the pairs of {what}"
        check_cost(on_host.cost(reach), name, reach, "use a smaller graph")

    def check_so_far(degree: Tensor, lengths: Tensor) -> None:
        bound = Reach([(int(lengths.numpy().max(initial=0)), num_nodes)], hops, 0).in_graphs(graphs)
        fits_device = is_far_below_limits(request.cost(bound, index), gauge_of(device))
        if fits_device and is_far_below_limits(on_host.cost(bound)):
            return
        reach = count_reach(lengths.numpy(), hops, degree.numpy(), exact=False)
        hub = reach.degree
        if hops > 1 and hub:  # A node and its neighbours are all within two hops of each other.
            groups = [(1, num_nodes - hub - 1), (hub + 1, hub + 1)]
            check(Reach(groups, hops, hub, exact=False, edge_triples=hub**2))
        check(reach)

    return choose("support", _ON_HOST).run(index, num_nodes, hops, check_so_far)


def _find(
    known: dict[int, Support], index: Tensor, num_nodes: int, graphs: int, hops: int, *call: Any
) -> Support:
    """Return the support from ``known``, or add it. ``call`` is a request and its name."""
    (request, what), device = call, index.device
    if hops not in known:
        with torch.inference_mode(False):
            known[hops] = _build(mirror_of(index), num_nodes, hops, graphs, device, *call)
    request.check(what, known[hops].reach.in_graphs(graphs), device, index)
    return known[hops]


def _build(
    edges: Mirror, num_nodes: int, hops: int, graphs: int, device: torch.device, *call: Any
) -> Support:
    tables = edges.found.get(("support", num_nodes, hops))
    tables = tables or search(edges, num_nodes, graphs, hops, device, *call)
    support = Support.from_host(tables[0], tables[1], hops, device)
    for table in support.pairs, support.nodes:
        torch._dynamo.mark_static(table, 0)
        torch._dynamo.maybe_mark_dynamic(table, 1)
    return support


def _run(
    index: Tensor, num_nodes: int, graphs: int, hops: int, *request: Any
) -> tuple[Tensor, Tensor]:
    # A compiler refills its buffers unseen, so the cache must not know them by identity.
    index = index.detach()
    known = supports_of(mirror_of(index).ids, num_nodes, index.device)
    support = _find(known, index, num_nodes, graphs, hops, *read_request(*request))
    return support.pairs.clone(), support.nodes.clone()


def _shape(index: Tensor, num_nodes: int, *_: Any) -> tuple[Tensor, Tensor]:
    pairs = torch.library.get_ctx().new_dynamic_size()
    return index.new_empty(4, pairs), index.new_empty(4, num_nodes)


_support = register(
    "support(Tensor index, SymInt num_nodes, SymInt graphs, int hops, SymInt? channels, "
    "str what, str request) -> (Tensor, Tensor)",
    _run,
    _shape,
)
