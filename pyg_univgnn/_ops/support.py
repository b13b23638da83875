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
from pyg_univgnn._batch.support import Support, Supports, count_reach
from pyg_univgnn._batch.tables import Mirror, mirror_of
from pyg_univgnn._batch.tracing import is_traced, register
from pyg_univgnn._batch.transfer import HOST, Ids, upload
from pyg_univgnn._kernels import choose, faster
from pyg_univgnn._ops.admission import Request, read_request

TABLES = Request(Footprint(2, held=1))
"""The request of a call that only finds the pairs."""

_IN_PLACE, _WITH_COPIES = (
    Request(Footprint(2, scratch=n) + Footprint(1, scratch=16)) for n in (1, 16)
)
"""What a search needs. Its tables have 8 numbers a pair. Torch or a device make copies of them."""

_ON_HOST = torch.empty(0, dtype=torch.float32, device="cpu")
"""The search reads no numbers, so this stands in for them when its kernel is chosen."""


def find_support(
    request: Request, what: object, edges: Edges, hops: int, max_degree: int | None = None
) -> Support:
    """Return the local pairs, if the call ``what`` on them is within the limits."""
    batch = edges.index, edges.graphs.num_rows(1), edges.graphs.batch_size, hops
    if is_traced():
        pairs, nodes = _support(*batch, *request.as_arguments(what), max_degree)
        return Support(pairs, nodes, hops, max_degree)
    return _find(edges.supports, *batch, max_degree, request, what)


def prepare_support(
    edges: Mirror, num_nodes: int, graphs: int, hops: int, max_degree: int | None
) -> None:
    """Find the tables now, and keep them with the mirror."""
    tables = search(edges, num_nodes, graphs, hops, max_degree, "cpu", TABLES, "Prepare")
    cap = [max_degree] if _binding(max_degree, _largest_degree(tables[1])) else []
    edges.found[("support", num_nodes, hops, *cap)] = tables


def _prepared(
    edges: Mirror, num_nodes: int, hops: int, max_degree: int | None
) -> tuple[Tensor, Tensor] | None:
    """Return the tables that :func:`prepare_support` has left for this search, or None."""
    uncapped = edges.found.get(("support", num_nodes, hops))
    if uncapped and not _binding(max_degree, _largest_degree(uncapped[1])):
        return uncapped
    return edges.found.get(("support", num_nodes, hops, max_degree))


def _binding(max_degree: int | None, largest_degree: int) -> int | None:
    """Return the cap, or None if it makes no node a hub. Such caps all share one support."""
    return max_degree if max_degree is not None and largest_degree > max_degree else None


def _largest_degree(nodes: Tensor) -> int:
    return int(nodes.numpy()[3].max(initial=0))


def search(
    edges: Mirror,
    num_nodes: int,
    graphs: int,
    hops: int,
    max_degree: int | None,
    device: torch.device | str,
    request: Request,
    what: object,
) -> tuple[Tensor, Tensor]:
    """Return the two matrices of a ``Support``, on the host.

    On a device, each hop would have to wait for the sizes of the one before.
    """
    device, index = torch.device(device), upload(edges.ids, HOST)
    on_host = _IN_PLACE if device.type == "cpu" and faster("support", _ON_HOST) else _WITH_COPIES

    def check(reach: Reach) -> None:
        request.check(what, reach.in_graphs(graphs), device, index)
        name = f"the search for the pairs of {what}"
        check_cost(on_host.cost(reach), name, reach, "use a smaller graph")

    def check_so_far(degree: Ids, lengths: Ids) -> None:
        bound = Reach([(int(lengths.max(initial=0)), num_nodes)], hops, 0).in_graphs(graphs)
        fits_device = is_far_below_limits(request.cost(bound, index), gauge_of(device))
        if fits_device and is_far_below_limits(on_host.cost(bound)):
            return
        reach = count_reach(lengths, hops, degree)
        hub = reach.degree
        # Unless the cap parts them, a node and its neighbours are all within two hops.
        if hops > 1 and hub and not _binding(max_degree, hub):
            groups = [(1, num_nodes - hub - 1), (hub + 1, hub + 1)]
            check(Reach(groups, hops, hub, exact=False, steps=(hub**3, hub**2)))
        check(reach)

    cap = num_nodes if max_degree is None else min(max_degree, num_nodes)
    return choose("support", _ON_HOST).run(index, num_nodes, hops, cap, check_so_far)


def _find(
    known: Supports,
    index: Tensor,
    num_nodes: int,
    graphs: int,
    hops: int,
    max_degree: int | None,
    *call: Any,
) -> Support:
    """Return the support from ``known``, or add it. ``call`` is a request and its name."""
    (request, what), device = call, index.device
    support = known.get((hops, max_degree)) or known.get((hops, None))
    if support is None or support.max_degree != _binding(max_degree, support.reach.degree):
        with torch.inference_mode(False):
            support = _build(mirror_of(index), num_nodes, hops, max_degree, graphs, device, *call)
        known[hops, support.max_degree] = support
    request.check(what, support.reach.in_graphs(graphs), device, index)
    return support


def _build(
    edges: Mirror,
    num_nodes: int,
    hops: int,
    max_degree: int | None,
    graphs: int,
    device: torch.device,
    *call: Any,
) -> Support:
    tables = _prepared(edges, num_nodes, hops, max_degree)
    tables = tables or search(edges, num_nodes, graphs, hops, max_degree, device, *call)
    max_degree = _binding(max_degree, _largest_degree(tables[1]))
    support = Support.from_host(*tables, hops, max_degree, device)
    for table in support.pairs, support.nodes:
        torch._dynamo.mark_static(table, 0)
        torch._dynamo.maybe_mark_dynamic(table, 1)
    return support


def _run(
    index: Tensor,
    num_nodes: int,
    graphs: int,
    hops: int,
    channels: int | None,
    what: str,
    request: str,
    max_degree: int | None = None,
) -> tuple[Tensor, Tensor]:
    # A compiler refills its buffers unseen, so the cache must not know them by identity.
    index = index.detach()
    known = supports_of(mirror_of(index).ids, num_nodes, index.device)
    call = read_request(channels, what, request)
    support = _find(known, index, num_nodes, graphs, hops, max_degree, *call)
    return support.pairs.clone(), support.nodes.clone()


def _shape(index: Tensor, num_nodes: int, *_: Any) -> tuple[Tensor, Tensor]:
    pairs = torch.library.get_ctx().new_dynamic_size()
    return index.new_empty(4, pairs), index.new_empty(4, num_nodes)


_support = register(
    "support(Tensor index, SymInt num_nodes, SymInt graphs, int hops, SymInt? channels, "
    "str what, str request, int? max_degree=None) -> (Tensor, Tensor)",
    _run,
    _shape,
)
