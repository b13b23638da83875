"""Sum a hidden tensor over the walks that end in each node: message passing at any order."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from pyg_univgnn._algebra.plan import HiddenPlan, max_steps, plan_hidden
from pyg_univgnn._batch.graphs import Edges
from pyg_univgnn._batch.tables import shared
from pyg_univgnn._batch.walks import Walks
from pyg_univgnn._kernels.pointwise import Activation, from_key, key_of
from pyg_univgnn._kernels.reference import walks
from pyg_univgnn._ops.routes import num_forms
from pyg_univgnn._ops.twins import define_streamed


def sum_over_walks(
    order: int, edges: Edges, act: Activation, pieces: Tensor, edge_weight: Tensor
) -> Tensor:
    """Return the weighted sums of hidden entries, ``[packed nodes, walk lengths * channels]``."""
    graphs, weight = edges.graphs, pad(edge_weight.to(pieces.dtype), (0, 1), value=1)
    return _sums(pieces, weight, edges.key(), graphs.key, graphs.num_rows(1), order, key_of(act))


def _case(pieces: Tensor, *options: Any) -> tuple[HiddenPlan, Walks, Activation]:
    """Return the first three arguments of a kernel, from the operator's last ones."""
    edges, sizes, _, order, act = options
    return plan_hidden(2, order, 1), shared(Walks, pieces.device, edges, sizes), from_key(act)


def _run(pieces: Tensor, weight: Tensor, *options: Any) -> Tensor:
    return walks.run(*_case(pieces, *options), pieces, weight)


def _run_gradient(grad: Tensor, pieces: Tensor, weight: Tensor, *rest: Any) -> Sequence[Tensor]:
    *options, needs = rest
    return walks.gradient(*_case(pieces, *options), needs[1], pieces, weight, grad)


def _shape(pieces: Tensor, *others: Any) -> Tensor:
    *_, rows, order, _ = others
    plan = plan_hidden(2, order, 1)
    channels = pieces.size(1) // num_forms(plan.broadcast, plan.in_rank)
    return pieces.new_empty(rows, max_steps(order) * channels)


_sums = define_streamed(
    "walk_sums(Tensor pieces, Tensor weight, Tensor edges, Tensor sizes, SymInt rows, int order, "
    "str act) -> Tensor",
    _run,
    _shape,
    _run_gradient,
    lambda *args: [_run(*args)],
    num_inputs=2,
)
