"""Launch the loops of ``branch_loops``, which do the steps of ``_ops/branch.py`` for ReLU."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyg_univgnn._algebra.paths import GROWTH
from pyg_univgnn._kernels.memory import empty
from pyg_univgnn._kernels.numba import branch_loops as loops
from pyg_univgnn._kernels.numba.local_terms import matrices_of
from pyg_univgnn._kernels.numba.loops import WIDTH, Floats, padded
from pyg_univgnn._kernels.numba.shares import ENTRIES_PER_THREAD, THREADS_PER_GRAPH
from pyg_univgnn._kernels.numba.threads import run_shares

_NO_EDGES, _NO_FEATURES = np.empty(0, np.int64), np.empty((0, 0), np.float32)


def accepts(pair_channels: int) -> bool:
    return pair_channels % WIDTH == 0


class Plan(NamedTuple):
    """What the backward pass reuses: copies of the weights, and tables."""

    tables: tuple[Any, ...]
    """The fields of a ``Graph`` after its first two."""
    weights: loops.Weights
    of_nodes: Floats  # [pair_channels, in_channels, padded to whole vectors]
    of_output: Floats  # [pair_channels, out_channels], without the gates
    gains: Floats  # [pair_channels, 1], what the gates multiply it by
    shares: int


def run(call: Any, operands: Any) -> tuple[Tensor, Tensor, Plan]:
    """Return the result, and then what :func:`gradient` takes last."""
    plan, (size, width) = _plan(call, operands), (len(operands.x), len(operands.gates))
    graph, shares = _graph(operands, plan), plan.shares
    out = empty(size, plan.of_output.shape[1])
    # `_state` cuts this into its parts.
    kept = empty((2 * size + len(graph.edge_rows) + 1) * width + 3 * size)
    state = _state(kept, size, width)
    state.measures[:, :1] = 0 if operands.sizes is None else _array(operands.sizes)
    known = shares, tuple(graph), tuple(plan.weights), tuple(state)
    run_shares(loops.project, shares, *known)
    loops.merge_parallel_edges(graph.slots, graph.edge_rows, state.on_edges)
    run_shares(loops.gather, shares, *known, call.bound, out.numpy())
    return out, kept, plan


def gradient(
    call: Any, operands: Any, needs: Any, grad: Tensor, kept: Tensor, plan: Plan
) -> tuple[Tensor | None, ...]:
    """Return the gradients of the operands. ``needs`` says of each whether it is wanted."""
    graph, shares, size, width = _graph(operands, plan), plan.shares, len(grad), len(plan.gains)
    of_weights = [np.zeros((shares, *weight.shape), np.float32) for weight in plan.weights[:4]]
    of_rows = empty(shares, size, width), empty(len(graph.edge_rows) + shares, width)
    sizes = np.empty((size, 1), np.float32)
    grads = loops.Gradients._make([*of_weights, *map(Tensor.numpy, of_rows), sizes])
    grad_x = empty(size if needs.x else 0, graph.x.shape[1])
    known = shares, *map(tuple, (graph, plan.weights, _state(kept, size, width), grads))
    run_shares(loops.gather_gradient, shares, *known, call.bound, _array(grad))
    run_shares(loops.project_gradient, shares, *known, plan.of_nodes, grad_x.numpy())

    of_nodes, of_paths, of_edges, of_gated = map(loops.sum_of_transposes, grads[:4])
    grad_attr = None
    if needs.edge_attr:
        on_edges = grads.on_edges.take(graph.slots.take(graph.edge_rows), axis=0)
        grad_attr = torch.from_numpy(on_edges) @ operands.of_edges
    return (
        grad_x if needs.x else None,
        torch.from_numpy(of_nodes),
        torch.from_numpy(of_paths),
        torch.from_numpy(of_gated * plan.gains),
        torch.from_numpy(GROWTH * (of_gated * plan.of_output).sum(1)),
        grad_attr,
        torch.from_numpy(of_edges) if needs.of_edges else None,
        torch.from_numpy(grads.sizes) if needs.sizes else None,
    )


def _plan(call: Any, operands: Any) -> Plan:
    of_nodes, of_paths, of_output, gates = map(_array, operands[1:5])
    (pairs, nodes), gains = matrices_of(call.support), 1 + GROWTH * gates[:, None]
    gated, of_edges, rows, slots = of_output * gains, gains[:, :0], _NO_EDGES, _NO_EDGES
    if operands.of_edges is not None:
        of_edges, rows = _array(operands.of_edges), call.edges.reverse_rows(call.support).numpy()
        slots = loops.find_slots(rows, pairs.shape[1])
    transposes = [weight.T.copy() for weight in (of_nodes, of_paths, of_edges, gated)]
    work = nodes.shape[1] * (of_nodes.size + gated.size)
    work += pairs.shape[1] * of_paths.size + len(rows) * of_edges.size
    shares = max(min(torch.get_num_threads(), THREADS_PER_GRAPH, work // ENTRIES_PER_THREAD), 1)
    tables = pairs, nodes, rows, slots, *map(Tensor.numpy, call.paths)
    weights = loops.Weights._make([*transposes, _padded(gated)])
    return Plan(tables, weights, _padded(of_nodes), of_output.copy(), gains, shares)


def _graph(operands: Any, plan: Plan) -> loops.Graph:
    edge_attr = _NO_FEATURES if operands.edge_attr is None else _array(operands.edge_attr)
    return loops.Graph(_array(operands.x), edge_attr, *plan.tables)


def _array(values: Tensor) -> Floats:
    return np.ascontiguousarray(values.numpy(force=True))


def _padded(matrix: Floats) -> Floats:
    """Return a copy with zeros after each row, up to a whole number of vectors."""
    out = np.zeros((len(matrix), padded(matrix.shape[1])), np.float32)
    out[:, : matrix.shape[1]] = matrix
    return out


def _state(kept: Tensor, size: int, width: int) -> loops.State:
    """Return the parts of the one tensor that autograd keeps for so many nodes and channels."""
    floats = _array(kept)
    measures, rows = floats[len(floats) - 3 * size :], floats[: len(floats) - 3 * size]
    rows = rows.reshape(-1, width)
    return loops.State(
        rows[:size], rows[size : 2 * size], rows[2 * size :], measures.reshape(-1, 3)
    )
