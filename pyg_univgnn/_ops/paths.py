"""The table of the paths between the nodes of each local pair, which a model's layers share."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyg_univgnn._algebra.paths import DAMPING, FIRST_PATH, GAIN
from pyg_univgnn._batch.graphs import Edges
from pyg_univgnn._batch.precision import widen
from pyg_univgnn._batch.pyg_arguments import SparseBatch
from pyg_univgnn._batch.support import Support
from pyg_univgnn._batch.tables import free_to_read, table
from pyg_univgnn._batch.tracing import is_traced
from pyg_univgnn._kernels import faster
from pyg_univgnn._ops.library import is_plain, refuse_tangents
from pyg_univgnn._ops.local import contract_local
from pyg_univgnn._ops.scatter import scatter


class PathTable(NamedTuple):
    """For each pair (i, j), the paths from j to i. ``_algebra/paths.py`` defines them."""

    features: Tensor  # [pairs, 4 * hops - 1]
    """The first shortest path by its length, and the ``asinh`` of the others by their cycle's."""
    scales: Tensor  # [nodes, 1]
    """The factor of each node's sum over its pairs."""


def path_table(batch: SparseBatch) -> PathTable:
    """Return the table, which is cached while the weights are the same and need no gradient."""
    weight = batch.edge_weight if batch.is_weighted else None
    if is_traced() or not (weight is None or _is_comparable(weight)):
        return _build(batch, is_fixed=False)
    # Other hops or another cap may give an equal support, so both are in the key.
    support = cast(Support, batch.support)
    kind = support.hops, support.max_degree, batch.x.dtype, batch.is_weighted
    last = _last_table(batch.edges, support, *kind)
    known_weight, found = last.get("entry", (None, None))
    if found is None or (weight is not None and not weight.equal(known_weight)):
        with torch.inference_mode(False), torch.no_grad():
            found = _build(batch, is_fixed=True)
            last["entry"] = None if weight is None else weight.clone(), found
    return found


def _is_comparable(weight: Tensor) -> bool:
    refuse_tangents([weight])
    needs_gradient = weight.requires_grad and torch.is_grad_enabled()
    return free_to_read(weight) and is_plain(weight) and not needs_gradient


@table
def _last_table(edges: Edges, support: Support, *kind: Any) -> dict[str, Any]:
    """Return the place for the last table of these edges, beside the weights that gave it."""
    return {}


def _build(batch: SparseBatch, is_fixed: bool) -> PathTable:
    """Unless the table ``is_fixed``, autograd and the tracers must be able to follow each step."""
    support = cast(Support, batch.support)
    # A weight counts as a share of an edge, parallel edges as one, and a loop as none.
    edges = scatter(batch.num_rows(), batch.reverse_rows(), widen(batch.edge_weight)[:, None])
    if is_fixed and (kernel := faster("paths", edges)):
        return PathTable(*kernel.run(support, edges.clamp_(-1, 1)))
    light = edges = edges.clamp(-1, 1).index_fill(0, support.diagonal, 0)

    # Paths of two edges pass through hubs too, so that every triangle counts. Longer ones do not.
    two_edges = None
    if support.max_degree is not None:
        light = edges * (support.degree <= support.max_degree)[support.index].all(0)[:, None]
    if support.max_degree is not None or support.hops == 1:
        two_edges = _multiply(batch, edges, edges).index_fill(0, support.diagonal, 0)

    paths = _count(batch, light) if support.hops > 1 else []
    paths = [edges, paths[0] if two_edges is None else two_edges, *paths[1:]]
    return _tabulate(support, torch.cat([torch.ones_like(edges), *paths], dim=1))


def _multiply(batch: SparseBatch, left: Tensor, right: Tensor) -> Tensor:
    return contract_local("ik,kj->ij", batch.graphs, cast(Support, batch.support), [left, right])


def _count(batch: SparseBatch, edges: Tensor) -> list[Tensor]:
    """Return the paths of 2 to ``2 * hops`` edges, each as ``[pairs, 1]``."""
    support = cast(Support, batch.support)
    (first, second), hops = support.index, support.hops
    returning = edges.index_select(0, support.transposed)
    degree = scatter(support.num_rows(1), first, edges * returning)
    onward = (degree - 1).relu()
    can_turn, turns = degree - onward, onward.index_select(0, second)
    one_way = can_turn.index_select(0, first) * edges.square() * (edges - returning)
    # By the length l from -1 on: U(l), and then U(l - 1) K, which has as many hops.
    zeros = torch.zeros_like(edges)
    walks = {-1: zeros, 0: (first == second)[:, None].to(edges.dtype), 1: edges}
    entered = {0: zeros, 1: one_way}
    for length in range(2, 2 * hops + 1):
        a, b = min(length - 1, hops), max(length - hops, 1)
        left = [walks[a], -walks[a - 1] * turns - entered[a - 1], -entered[a], walks[a]]
        right = [walks[b], walks[b - 1], walks[b - 2], one_way]
        terms = _multiply(batch, torch.cat(left, 1), torch.cat(right, 1))
        walks[length], entered[length] = terms[:, :3].sum(1, keepdim=True), terms[:, 3:]
    can_turn = can_turn.index_select(0, second)
    return [walks[length] - walks[length - 2] * can_turn for length in range(2, 2 * hops + 1)]


def _tabulate(support: Support, paths: Tensor) -> PathTable:
    """Return the table of ``paths [pairs, 2 * hops + 1]``, whose first column is ones."""
    is_shortest = support.distance[:, None] == torch.arange(paths.size(1), device=paths.device)
    first = paths.clamp(-1, 1) * is_shortest
    # The pairs at distance d close cycles of d + 2 edges and more, and no cycle has 2.
    further, hops = (paths - first)[:, 2:].asinh(), support.hops
    cycles = sum(pad(further * is_shortest[:, d, None], (d, hops - d)) for d in range(hops + 1))
    features = torch.cat([FIRST_PATH * first[:, : hops + 1], cast(Tensor, cycles)[:, 1:]], dim=1)
    totals = scatter(support.num_rows(1), support.index[0], features.abs().sum(1, keepdim=True))
    return PathTable(features, GAIN / (1 + DAMPING * totals))
