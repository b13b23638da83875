"""All that ``PairBranch`` computes: in torch's operations, or on a CPU as one step for autograd.

On small graphs, torch's forty operations would take longer than the convolution beside them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from pyg_univgnn._algebra.paths import GROWTH, LARGEST_SIZE, LEAST_BOUND
from pyg_univgnn._batch.graphs import Edges
from pyg_univgnn._batch.precision import squared_lengths, widen
from pyg_univgnn._batch.support import Support
from pyg_univgnn._batch.tracing import is_traced
from pyg_univgnn._kernels import faster
from pyg_univgnn._kernels.pointwise import Activation, stock_name
from pyg_univgnn._ops.library import eager_function, is_intact, is_plain, refuse_tangents
from pyg_univgnn._ops.local import contract_local
from pyg_univgnn._ops.paths import PathTable
from pyg_univgnn._ops.twins import pull_back


class Call(NamedTuple):
    """The arguments that have no gradient in the kernel.

    Autograd cannot free what is kept here, so it must hold no features of nodes or edges.
    """

    edges: Edges
    support: Support
    paths: PathTable
    act: Activation
    bound: float
    """The factor by which a node's squared size becomes the bound of its correction."""


class Operands(NamedTuple):
    """The arguments that may have one. Each weight has a row for each channel of the pairs."""

    x: Tensor  # [nodes, in_channels]
    of_nodes: Tensor  # [pair_channels, in_channels]
    of_paths: Tensor  # [pair_channels, features]
    of_output: Tensor  # [pair_channels, out_channels]
    gates: Tensor  # [pair_channels]
    edge_attr: Tensor | None  # [edges, edge_dim]
    of_edges: Tensor | None  # [pair_channels, edge_dim]
    sizes: Tensor | None  # [nodes, 1]
    """What is added to the mean square of each row of ``x``, to give the node's size."""


def correct(call: Call, operands: Operands) -> Tensor:
    """Return the correction of each node, as ``[nodes, out_channels]``."""
    tensors = [tensor for tensor in (*operands, *call.paths) if tensor is not None]
    if is_traced() or not (kernel := faster("branch", operands.x, operands.of_paths.size(0))):
        return _in_torch(call, operands)
    is_readable = all(x.dtype == torch.float32 and x.is_cpu and is_plain(x) for x in tensors)
    is_usual = stock_name(call.act) == "relu" and not torch.is_autocast_enabled("cpu")
    if not (is_readable and is_usual) or call.paths.features.requires_grad:
        return _in_torch(call, operands)
    if not _shapes_fit(call, operands):
        return _in_torch(call, operands)  # It says what is wrong.
    return _in_kernel(kernel, call, *operands)


def _shapes_fit(call: Call, operands: Operands) -> bool:
    """The kernel checks no address, and a caller may have replaced a weight by any tensor."""
    x, of_nodes, of_paths, of_output, gates, edge_attr, of_edges, _ = operands
    width = of_paths.size(0)
    return (
        of_nodes.shape == (width, x.size(1))
        and of_paths.shape == (width, call.paths.features.size(1))
        and of_output.shape[:-1] == gates.shape == (width,)
        and (edge_attr is None or of_edges is None or of_edges.shape == (width, edge_attr.size(1)))
    )


def _in_torch(call: Call, operands: Operands) -> Tensor:
    x, of_nodes, of_paths, of_output, gates, edge_attr, of_edges, more_sizes = operands
    edges, support, (features, scales) = call.edges, call.support, call.paths

    # Each pair (i, j) turns its paths and its edge into a filter on what j sends to i.
    filters = widen(linear(features.to(of_paths.dtype), of_paths))  # [pairs, pair_channels]
    if edge_attr is not None and of_edges is not None:
        rows = edges.reverse_rows(support)
        filters = filters.index_add(0, rows, widen(linear(edge_attr, of_edges)))
    factors = [widen(call.act(filters.to(of_paths.dtype))), 1 + widen(linear(x, of_nodes))]
    sums = scales * contract_local("ij,j->i", edges.graphs, support, factors)
    correction = widen((sums * (1 + GROWTH * widen(gates))).to(of_output.dtype) @ of_output)

    # A correction that is long for the node's size is shrunk, and keeps its direction.
    sizes = squared_lengths(x) / max(x.size(1), 1) + (0 if more_sizes is None else more_sizes)
    bounds = call.bound * sizes.clamp(max=LARGEST_SIZE).square() + LEAST_BOUND
    return correction * (1 + (correction / bounds).square().mean(1, keepdim=True)).rsqrt()


def _forward(ctx: Any, kernel: Any, call: Call, *operands: Any) -> Tensor:
    out, kept, ctx.plan = kernel.run(call, Operands(*operands))
    ctx.save_for_backward(*operands, kept)
    ctx.kernel, ctx.call = kernel, call
    ctx.shapes = [None if x is None else x.shape for x in (*operands, kept)]
    return out


def _backward(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
    *operands, kept = saved = ctx.saved_tensors
    shapes = zip(saved, ctx.shapes, strict=True)
    is_readable = is_plain(grad) and all(x is None or is_intact(x, shape) for x, shape in shapes)
    if is_readable and not torch.is_grad_enabled():
        refuse_tangents([grad])
        known = Operands(*operands), Operands(*ctx.needs_input_grad[2:]), grad, kept, ctx.plan
        return None, None, *ctx.kernel.gradient(ctx.call, *known)

    # A second derivative may follow, or the kernel cannot read one of the tensors.
    def twin(*present: Tensor) -> list[Tensor]:
        return [_in_torch(ctx.call, Operands(*spread(present)))]

    def spread(present: Sequence[Tensor]) -> list[Any]:
        remaining = iter(present)
        return [None if x is None else next(remaining) for x in operands]

    return None, None, *spread(pull_back(twin, [x for x in operands if x is not None], [grad]))


_in_kernel = eager_function("pair_branch", _backward, _forward)
