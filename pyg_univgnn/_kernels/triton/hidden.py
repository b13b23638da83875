"""Launch the kernel of the order-3 hidden tensor, forwards or backwards."""

from functools import cache

from torch import Tensor

from pyg_univgnn._algebra.cost import Census
from pyg_univgnn._algebra.plan import HiddenPlan
from pyg_univgnn._algebra.pooling import Pooling, Route
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._kernels.triton.grid import LANES, blocks, count_tiles, launch, tiles

SIDE = 4
"""The side of a tile. Going back, three tiles and two tensors' pointers fill the registers."""

ENOUGH_PROGRAMS = 2**13
"""So many fill a large GPU a few times. With fewer, several share each strip of rows."""

_DIAGONALS = (0, 1, 1), (0, 1, 0), (0, 0, 1)
_NODE_FORMS = (
    *(Pooling((0, 1, 2), (axis,)) for axis in range(3)),
    *(Pooling(pattern, (pattern[axis],)) for axis, pattern in enumerate(_DIAGONALS)),
    *(Pooling(pattern, (pattern[axis - 1],)) for axis, pattern in enumerate(_DIAGONALS)),
    Pooling((0, 0, 0), (0,)),
)
"""The ten forms of rank 1, by the kernel's kinds and then by axis."""


def accepts(plan: HiddenPlan, act: str) -> bool:
    return plan.order == 3 and act in ("relu", "sigmoid")


def gradient(
    plan: HiddenPlan, layout: Layout, act: str, mean: bool, *tensors: Tensor
) -> tuple[Tensor, Tensor]:
    nodes, pairs = run(plan, layout, act, mean, *tensors)
    grad_lower = nodes if tensors[0].size(1) else tensors[0].new_empty(tensors[0].shape)
    return grad_lower, pairs if plan.in_rank == 2 else nodes


def run(
    plan: HiddenPlan,
    layout: Layout,
    act: str,
    mean: bool,
    lower: Tensor,
    pieces: Tensor,
    *grads: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the cube's forms of ranks 1 and 2, or with ``grads`` those of its input's gradient."""
    channels = plan.channels(pieces.size(1))
    absent, parts = pieces.new_empty(0, 0), _count_parts(layout.census, channels)
    nodes, pairs = (lower, pieces) if plan.in_rank == 2 else (pieces, absent)
    source = _side(plan.broadcast, nodes, pairs)
    upstream = _side(plan.pool, *grads) if grads else source
    route, rank = (plan.broadcast, plan.in_rank) if grads else (plan.pool, plan.out_rank)
    width = nodes.size(1) if grads else len(route.forms(1)) * channels
    sums = pieces.new_empty(parts, layout.num_rows(1), width)
    top = pieces.new_empty(layout.num_rows(2), 6 * channels) if rank == 2 else absent
    strips = tiles(layout, SIDE, 1)
    launch(
        "hidden",
        len(strips) * parts * 3,
        channels,
        *_side(route, sums, top),
        *source,
        *upstream,
        strips,
        parts,
        layout.num_rows(1),
        int(mean),
        int(rank == 2),
        RELU=act == "relu",
        BACKWARD=bool(grads),
        SOURCE_PAIRS=plan.in_rank == 2,
        GRAD_PAIRS=bool(grads) and plan.out_rank == 2,
        SIDE=SIDE,
    )
    return sums.sum(0), top


def _side(route: Route, nodes: Tensor, pairs: Tensor) -> tuple[Tensor, int, int, Tensor]:
    """Return the kernel's four arguments for the matrices of ranks 1 and 2."""
    width = nodes.size(-1)
    return nodes.contiguous(), width, _columns(route) if width else 0, pairs.contiguous()


@cache
def _columns(route: Route) -> int:
    """Return a hexadecimal digit for each of ``_NODE_FORMS``: its column from 1, or 0 if absent.

    A table would have to be copied to the device.
    """
    forms = enumerate(route.forms(1), start=1)
    return sum(column << 4 * _NODE_FORMS.index(form) for column, form in forms)


def _count_parts(census: Census, channels: int) -> int:
    """Return how many programs share each strip."""
    programs = 3 * count_tiles(census, SIDE, 1) * blocks(channels, LANES)
    return min(blocks(ENOUGH_PROGRAMS, max(programs, 1)), blocks(census.largest, SIDE))
