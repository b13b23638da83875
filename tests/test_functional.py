"""Arithmetic on ``GraphTensor`` and the other public operations, against each graph's tensor."""

import operator

import numpy as np
import pytest
import torch
from deep_twins import standard_scores
from helpers import assert_same_values_and_gradients, random_batch, random_dense
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten, tree_map

from pyg_univgnn import GraphTensor, cat, einsum, graph_norm, max_readout, update_diagonal
from pyg_univgnn.nn import EquivariantLinear

SIZES = [3, 0, 1, 0, 4, 2]
OPERATIONS = [operator.add, operator.sub, operator.mul, operator.truediv]


def case(order, channels=2):
    dense = random_dense(SIZES, order, channels)
    return GraphTensor.from_list(dense, SIZES), dense


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("order", [0, 1, 2, 3])
@pytest.mark.parametrize("widths", [(2, 2), (1, 2), (2, 1)], ids=str)
def test_two_tensors(operation, order, widths):
    (a, left), (b, right) = (case(order, width) for width in widths)
    expected = list(map(operation, left, right))
    assert_same_values_and_gradients(operation(a, b).to_list(), expected, left + right)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(
    "other", [3, 0.5, np.float64(2), torch.tensor(2.0), torch.tensor([2.0, 5])]
)
def test_a_number_or_a_vector_on_either_side(operation, other):
    a, dense = case(2)
    plain = other.item() if isinstance(other, np.generic) else other
    assert_close(operation(a, other).to_list(), [operation(each, plain) for each in dense])
    assert_close(operation(other, a).to_list(), [operation(plain, each) for each in dense])


@pytest.mark.parametrize("orders", [(2, 2), (2, 1), (1, 2), (1, 1)], ids=str)
def test_matrix_products(orders):
    (a, left), (b, right) = map(case, orders)
    expected = [
        torch.stack([x[..., c] @ y[..., c] for c in range(2)], dim=-1)
        for x, y in zip(left, right, strict=True)
    ]
    assert_close((a @ b).to_list(), expected)


def test_negation_sums_and_detaching():
    a, dense = case(2)
    assert_close(sum([a, -a, a]).apply(torch.exp).to_list(), [each.exp() for each in dense])
    assert a.values.requires_grad
    assert not a.detach().values.requires_grad


def test_equal_arguments_give_the_same_graphs():
    data = random_batch([3, 2])
    a = GraphTensor.from_pyg(data.x, data.edge_index, batch=data.batch)
    other = GraphTensor.from_set(torch.ones(5), torch.tensor([0, 0, 1, 1, 1]))
    b = GraphTensor.from_pyg(data.x, data.edge_index, batch=data.batch.clone())
    assert_close((a + b).values, 2 * a.values)
    assert_close(tree_map(operator.add, a, b).to_list(), (a + b).to_list())
    assert tree_flatten(a)[0] == [a.values]
    with pytest.raises(ValueError, match="different graphs"):
        einsum("ii->i", a) + other
    with pytest.raises(ValueError, match="different graphs"):
        a + GraphTensor.from_pyg(data.x, data.edge_index, None, data.batch, 3)


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("summed", [0, 2])
def test_graph_norm(order, summed):
    a, dense = case(order)
    scaled = [each.reshape(1, -1, 2) / len(each) ** (summed / 2) for each in dense if len(each)]
    actual = [each.reshape(1, -1, 2) for each in graph_norm(a, 0.1, summed=summed).to_list()]
    expected = [standard_scores(each, 0.1) for each in scaled]
    assert_same_values_and_gradients([each for each in actual if each.numel()], expected, dense)


@pytest.mark.parametrize("letters", ["i", "ii", "iii"])
def test_update_diagonal(letters):
    a, dense = case(len(letters))
    actual = update_diagonal(GraphTensor.from_list(dense), torch.sin)
    expected = a + einsum(f"i->{letters}", einsum(f"{letters}->i", a).apply(torch.sin))
    assert_same_values_and_gradients([actual.values], [expected.values], dense)


def test_cat_and_max_readout():
    a = GraphTensor.from_list(
        [torch.tensor([[1.0, -5], [3, -2]]).unsqueeze(2), torch.ones(1, 1, 1)]
    )
    assert max_readout(cat([a, -a]), 0).values.tolist() == [[1, 2, 3, 5], [1, -1, 0, 0]]
    assert max_readout(a, 1).values.tolist() == [[1, -5], [-2, 3], [1, 0]]


def test_errors_name_the_cause():
    pairs, nodes, graphs = (case(order)[0] for order in (2, 1, 0))
    for error, message, run in [
        (ValueError, r"orders \[2, 1\].*einsum", lambda: pairs + nodes),
        (ValueError, r"orders \[2, 1\]", lambda: cat([pairs, nodes])),
        (ValueError, r"\[2, 3\] channels", lambda: pairs * torch.ones(3)),
        (ValueError, "with_values", lambda: pairs * pairs.values),
        (TypeError, "unsupported operand", lambda: pairs + None),
        (TypeError, "to mix channels", lambda: pairs @ torch.ones(2, 2)),
        (ValueError, "use einsum", lambda: pairs @ graphs),
        (ValueError, "order 0", lambda: graph_norm(graphs)),
        (ValueError, "eps is -1", lambda: graph_norm(pairs, -1)),
        (ValueError, "one row for each node", lambda: update_diagonal(pairs, lambda x: x[1:])),
        (ValueError, "4 channels", lambda: update_diagonal(pairs, lambda x: x.repeat(1, 2))),
        (ValueError, "summed is -1", lambda: graph_norm(pairs, summed=-1)),
        (ValueError, "expected 2, and 0 or 1", lambda: max_readout(nodes, 0)),
    ]:
        with pytest.raises(error, match=message):
            run()


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("spoil", [lambda v: v[:2], lambda v: v.repeat(2, 1), lambda v: v[None]])
def test_values_that_a_tree_map_resized_are_refused(order, spoil):
    a = tree_map(spoil, case(order, 16)[0].to(torch.float32))
    for run in (lambda a: a @ a, graph_norm, EquivariantLinear(16, 2, in_order=order)):
        with pytest.raises(ValueError, match="one row for each entry"):
            run(a)
