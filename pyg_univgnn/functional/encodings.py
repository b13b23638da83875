"""Features of pairs: distances between points, and hop counts and random walks on a graph."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch_geometric.typing import Adj

from pyg_univgnn._algebra.options import check_count
from pyg_univgnn._batch.arguments import check_features
from pyg_univgnn._batch.batch_scope import LEFT_OUT, BatchVector
from pyg_univgnn._batch.collated import require_batch
from pyg_univgnn._batch.tracing import traceable
from pyg_univgnn.functional.products import einsum
from pyg_univgnn.functional.rows import cat, widen
from pyg_univgnn.tensor import GraphTensor, check_operands


@traceable
def pair_distances(
    pos: Tensor,
    batch: BatchVector = LEFT_OUT,
    batch_size: int | None = None,
    *,
    edge_index: Adj | None = None,
    hops: int | None = None,
    max_degree: int | None = None,
) -> GraphTensor:
    """The Euclidean distance between every two points of each graph, in one channel.

    Where two points coincide, as on the diagonal, its derivatives are zero and not NaN.

    Args:
        pos: ``[N, dimensions]``.
        batch: Each point's graph, or None for one graph. Coordinates do not show where a graph
            ends, so only a local tensor, or a call inside ``using_batch``, can leave it out.
        batch_size: The number of graphs.
        edge_index: With ``hops``, the edges along which they are counted.
        hops: For a local tensor, as in ``GraphTensor.from_pyg``.
        max_degree: Likewise.

    Shapes:
        - **input:** ``pos [N, dimensions]``, ``batch [N]``, ``edge_index [2, E]``
        - **output:** ``[n, n, 1]`` for each graph

    >>> pair_distances(torch.tensor([[0.0, 0.0], [3.0, 4.0]]), None).to_list()[0].squeeze(-1)
    tensor([[0., 5.],
            [5., 0.]])
    """
    if (edge_index is None) != (hops is None):
        raise ValueError("edge_index and hops say which pairs to keep; pass both, or neither")
    points = GraphTensor.from_set(check_features("pos", pos, None, "point"), batch, batch_size)
    if edge_index is None:
        points = GraphTensor(1, points.values, require_batch(points._graphs))
    else:
        graph = points.values.detach()[:, :0], edge_index, None, batch, batch_size
        near = GraphTensor.from_pyg(*graph, hops=hops, max_degree=max_degree)
        points = einsum("ii->i", near).with_values(points.values)
    wide = widen(points)
    return (einsum("i->ij", wide) - einsum("j->ij", wide)).apply(_length).to(points.dtype)


@traceable
def walk_probabilities(adjacency: GraphTensor, steps: int) -> GraphTensor:
    """In channel t, the probability that a random walk from i is at j after t + 1 steps.

    A step follows an edge in proportion to the size of its weight, and a walk ends at a node with
    no edge out. It fades where the weights out add up to less than 1e-12. With a
    ``max_degree``, the first two steps are exact, and later ones miss some walks through hubs.

    Args:
        adjacency: The edges in one channel, as from ``GraphTensor.from_pyg(None, edge_index)``.
        steps: The channels of the result. On a local tensor, at most twice its ``hops``.

    Shapes:
        - **input:** ``[n, n, 1]`` for each graph
        - **output:** ``[n, n, steps]``

    >>> path = GraphTensor.from_pyg(None, torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]]))
    >>> walk_probabilities(path, 2).to_list()[0][0].T
    tensor([[0.0000, 1.0000, 0.0000],
            [0.5000, 0.0000, 0.5000]])
    """
    _check_adjacency(adjacency)
    steps = check_count("steps", steps, 1)
    if adjacency.hops is not None and steps > 2 * adjacency.hops:
        raise ValueError(
            f"steps is {steps}, but such walks leave the pairs that adjacency keeps; "
            f"build it with hops={-(-steps // 2)}"
        )
    sizes = widen(adjacency).abs()
    # The gradient of a share is the difference of two terms as large as 1 / total. So the rows are
    # first scaled by a constant, which brings each total to 1, and those terms cancel exactly.
    totals, faintest = einsum("ij->i", sizes.detach()), 1e-12
    step = sizes / einsum("i->ij", totals.clamp(min=faintest))
    if sizes.values.requires_grad:
        ones = einsum("ij->i", step).where(totals.ge(faintest), 1)
        step = step / einsum("i->ij", ones)
    return _powers(step, steps, _product).to(adjacency.dtype)


@traceable
def hop_counts(adjacency: GraphTensor, most: int) -> GraphTensor:
    """In channel t, 1 where the shortest path from i to j has t edges, whichever way they point.

    Args:
        adjacency: As in :func:`walk_probabilities`. Each entry but zero is an edge.
        most: The last channel. Pairs that are further apart, or not connected, have only zeros.
            With a ``max_degree``, a path of three or more edges through a hub may be missed.

    Shapes:
        - **input:** ``[n, n, 1]`` for each graph
        - **output:** ``[n, n, most + 1]``

    >>> path = GraphTensor.from_pyg(None, torch.tensor([[0, 1], [1, 2]]))
    >>> hop_counts(path, 1).to_list()[0][2]
    tensor([[0., 0.],
            [0., 1.],
            [1., 0.]])
    """
    _check_adjacency(adjacency)
    edges = adjacency.apply(lambda weights: (weights != 0).float())
    loops = einsum("ii->ii", edges.apply(torch.ones_like))
    near = (loops + edges + einsum("ji->ij", edges)).sign()
    reach = _powers(near, check_count("most", most, 1), lambda a, b: _product(a, b).sign())
    counts = torch.cat([loops.values, reach.values.diff(dim=1, prepend=loops.values)], dim=1)
    return adjacency.with_values(counts.to(adjacency.dtype))


def _product(a: GraphTensor, b: GraphTensor) -> GraphTensor:
    return einsum("ik,kj->ij", a, b)


def _powers(
    matrix: GraphTensor, count: int, multiply: Callable[[GraphTensor, GraphTensor], GraphTensor]
) -> GraphTensor:
    """The powers 1 to ``count`` of a matrix of one channel, one in each channel.

    No factor is a power above half of ``count``, rounded up, so local pairs of so many hops do.
    """
    if count == 1:
        return matrix
    lower = _powers(matrix, -(-count // 2), multiply)
    return cat([lower, multiply(lower[..., : count // 2], lower[..., -1])])


def _check_adjacency(adjacency: GraphTensor) -> None:
    check_operands([adjacency])
    if adjacency.order != 2 or adjacency.channels != 1:
        raise ValueError(
            f"adjacency has order {adjacency.order} and {adjacency.channels} channels, "
            f"expected 2 and 1; build it with GraphTensor.from_pyg(None, edge_index, batch=batch)"
        )


def _length(vectors: Tensor) -> Tensor:
    """The length of each row. The root never sees a zero, where its derivative is infinite."""
    squares = vectors.square().sum(1, keepdim=True)
    return squares.where(squares != 0, 1).sqrt().where(squares != 0, 0)
