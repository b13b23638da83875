"""``einsum``, and two matrix products of local tensors that no einsum expresses."""

import torch
from torch import Tensor

from pyg_univgnn._algebra.footprint import Footprint
from pyg_univgnn._batch.arguments import check_tuples, common_width
from pyg_univgnn._batch.precision import widen
from pyg_univgnn._batch.reading import tuples_in
from pyg_univgnn._batch.support import Support, near_pairs
from pyg_univgnn._batch.tracing import reading, traceable
from pyg_univgnn._ops.admission import Request, admit_local
from pyg_univgnn._ops.bridges import overlaps, send_rows
from pyg_univgnn.tensor import GraphTensor, check_alike, contracted


@traceable
def einsum(equation: str, *operands: GraphTensor, aggr: str = "sum") -> GraphTensor:
    """``torch.einsum`` over the nodes, within each graph and channel.

    The equation has a letter for each node axis, and none for graphs or channels. A letter that
    only the output has is broadcast, and one that the output repeats writes a diagonal. No tensor
    of higher order than the operands and the output is stored. On local tensors it gives the
    dense result, kept on their pairs.

    Args:
        equation: Such as ``"ik,kj->ij"``, or ``str`` of an operator of a ``Basis``.
        operands: On the same graphs, with equally many channels or one.
        aggr: ``"sum"``, or ``"mean"`` to divide by the graph's size for each summed letter.

    Shapes:
        - **input:** ``[n, ..., n, C]`` for each graph, with a node axis for each letter of its term
        - **output:** the same, with a node axis for each letter after the arrow

    >>> a = GraphTensor.from_list([torch.ones(3, 3, 1), torch.ones(2, 2, 1)])
    >>> einsum("ij,jk,ki->", a, a, a).values.flatten()
    tensor([27.,  8.])
    """
    if not isinstance(equation, str):
        raise TypeError(f"equation is a {type(equation).__name__}, expected a str")
    return contracted(equation, operands, aggr)


@traceable
def product_at(a: GraphTensor, b: GraphTensor, index: Tensor) -> Tensor:
    """The entries ``[M, C]`` of the matrix product at the pairs ``index [2, M]``.

    Of local tensors, it computes only those, and does not mask them: it reaches twice as far as
    ``(a @ b).at(index)``.

    Shapes:
        - **input:** ``a`` and ``b`` are ``[n, n, C]`` for each graph; ``index [2, M]``
        - **output:** ``[M, C]``

    >>> a = GraphTensor.from_pyg(None, torch.tensor([[0, 1], [1, 2]]), hops=1)
    >>> product_at(a, a, torch.tensor([[0, 2], [2, 0]])).flatten()
    tensor([1., 0.])
    """
    if _check_matrices(a, b, "product_at") is None:
        return einsum("ik,kj->ij", a, b).at(index)
    index = reading(tuples_in)(a._graphs, "index", check_tuples("index", index, 2))
    support, left, right = _admit(a, b, "product_at", Footprint(2, saved=3, scratch=1, work=1))
    return overlaps(support, index, left, _transposed(right, a)).to(_dtype(a, b))


@traceable
def edge_product(a: GraphTensor, b: GraphTensor) -> GraphTensor:
    """``near(a) @ b + a @ near(b)``, where ``near`` keeps the pairs that are at most a hop apart.

    A node of degree d adds d² to its work within two hops, where it adds d³ to that of ``a @ b``.

    Shapes:
        - **input:** ``[n, n, C]`` for each graph, on the same local pairs
        - **output:** the same

    >>> a = GraphTensor.from_pyg(None, torch.tensor([[0, 1], [1, 2]]), hops=2)
    >>> edge_product(a, a).at(torch.tensor([[0], [2]]))
    tensor([[2.]])
    """
    if _check_matrices(a, b, "edge_product") is None:
        raise ValueError(
            "edge_product got dense tensors, which know no edges; build them with hops="
        )
    per_channel = Footprint(2, saved=3, scratch=4) + Footprint("edge_triples", work=2)
    support, left, right = _admit(a, b, "edge_product", per_channel)
    near, index = reading(near_pairs)(support)  # Their rows [M], and their nodes [2, M].
    reverse = support.transposed.index_select(0, near)
    along = send_rows(support, index, left.index_select(0, near), right)
    # The second term is the transpose of near(b).T @ a.T, which has the form of the first.
    against = send_rows(support, index, right.index_select(0, reverse), _transposed(left, a))
    return a.with_values((along + _transposed(against, a)).to(_dtype(a, b)))


def _check_matrices(a: GraphTensor, b: GraphTensor, name: str) -> Support | None:
    support = check_alike([a, b])
    if a.order != 2:
        raise ValueError(f"the operands have order {a.order}, but {name} needs order 2")
    return support


def _admit(
    a: GraphTensor, b: GraphTensor, name: str, per_channel: Footprint
) -> tuple[Support, Tensor, Tensor]:
    """After the size limit: the support, and both values in one width and at least float32."""
    width, dtype = common_width([a.channels, b.channels]), _dtype(a, b)
    grad = torch.is_grad_enabled() and (a.values.requires_grad or b.values.requires_grad)
    assert a._support is not None
    request = Request(Footprint(), dtype.itemsize, grad, per_channel=per_channel, channels=width)
    support = admit_local(request, name, a._graphs, a._support)
    left, right = (widen(x.values.to(dtype)).expand(-1, width) for x in (a, b))
    return support, left, right


def _dtype(a: GraphTensor, b: GraphTensor) -> torch.dtype:
    return torch.promote_types(a.dtype, b.dtype)


def _transposed(values: Tensor, pairs: GraphTensor) -> Tensor:
    return einsum("ji->ij", pairs.with_values(values)).values
