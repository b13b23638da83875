"""Find a batch's local pairs, once. A call's price is checked before they are stored."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyg_univgnn._algebra.cost import Reach
from pyg_univgnn._algebra.pricing import Pricer
from pyg_univgnn._batch.graphs import Edges
from pyg_univgnn._batch.reading import supports_of
from pyg_univgnn._batch.support import Support, count_reach
from pyg_univgnn._batch.tables import Mirror, mirror_of
from pyg_univgnn._batch.tracing import is_traced, register
from pyg_univgnn._batch.transfer import HOST, upload
from pyg_univgnn._kernels import choose
from pyg_univgnn._ops.admission import Request, check_reach, is_cheap

TABLES = Request(("price_dense", 2, False), 4, channels=0)
"""Of the pairs alone."""


def find_support(request: Request, what: object, edges: Edges, hops: int) -> Support:
    given = edges.index, edges.graphs.num_rows(1), edges.graphs.batch_size, hops
    if is_traced():
        pairs, nodes = _support(*given, *request.as_arguments(what))
        return Support(pairs, nodes, hops)
    return _find(edges.supports, *given, request, what)


def search(
    edges: Mirror,
    num_nodes: int,
    graphs: int,
    hops: int,
    device: torch.device | str,
    request: Request,
    what: object,
) -> tuple[Tensor, Tensor]:
    """The two matrices, on the host. On a device, each hop would wait for the sizes of the last."""
    sizes = num_nodes, edges.ids.shape[1], graphs
    check = partial(check_reach, request, what, graphs, sizes[1], device)

    def check_so_far(degree: Tensor, lengths: Tensor) -> None:
        if is_cheap(request, device, int(lengths.numpy().max(initial=0)), *sizes):
            return
        reach = count_reach(lengths.numpy(), hops, degree.numpy(), exact=False)
        hub = reach.degree
        if hops > 1 and hub:  # A node and its neighbours are all within two hops of each other.
            groups = [(1, num_nodes - hub - 1), (hub + 1, hub + 1)]
            check(Reach(groups, hops, hub, exact=False, near=(hub, hub**2)))
        check(reach)

    kernel = choose("support", Pricer(Reach([], hops, 0), 4))
    return kernel.run(upload(edges.ids, HOST), num_nodes, hops, check_so_far)


def _find(
    known: dict[int, Support], index: Tensor, num_nodes: int, graphs: int, hops: int, *priced: Any
) -> Support:
    (request, what), device = priced, index.device
    if hops not in known:
        with torch.inference_mode(False):
            known[hops] = _build(mirror_of(index), num_nodes, hops, graphs, device, *priced)
    check_reach(request, what, graphs, index.size(1), device, known[hops].reach)
    return known[hops]


def _build(
    edges: Mirror, num_nodes: int, hops: int, graphs: int, device: torch.device, *priced: Any
) -> Support:
    tables = edges.found.get(("support", num_nodes, hops))
    tables = tables or search(edges, num_nodes, graphs, hops, device, *priced)
    support = Support.from_host(tables[0], tables[1], hops, device)
    for each in support.pairs, support.nodes:
        torch._dynamo.mark_static(each, 0)
        torch._dynamo.maybe_mark_dynamic(each, 1)
    return support


def _run(
    index: Tensor, num_nodes: int, graphs: int, hops: int, *rest: Any
) -> tuple[Tensor, Tensor]:
    # A compiler refills its buffers unseen, so the cache must not know them by identity.
    index = index.detach()
    known = supports_of(mirror_of(index).ids, num_nodes, index.device)
    support = _find(known, index, num_nodes, graphs, hops, *Request.from_arguments(*rest))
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
