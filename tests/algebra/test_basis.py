import pytest
import twins
from helpers import run_python

from pyg_univgnn import Basis

BELL = [1, 1, 2, 5, 15, 52, 203, 877]


@pytest.mark.parametrize("total", range(8))
def test_one_operator_for_each_partition_in_sorted_order(total):
    for in_order in range(total + 1):
        basis = Basis(in_order, total - in_order)
        assert len(basis) == BELL[total]
        assert [operator.partition for operator in basis] == twins.growth_strings(total)


def test_operators_print_like_einsum():
    assert list(map(str, Basis(2, 1))) == ["ii->i", "ii->j", "ij->i", "ij->j", "ij->k"]
    assert list(map(str, Basis(0, 2))) == ["->ii", "->ij"]


def test_basis_is_an_immutable_value():
    basis = Basis(2, 2)
    assert len({basis, Basis(2, 2), Basis(1, 3)}) == 2
    assert len(set(basis)) == 15
    assert basis[-2:] == (basis[13], basis[14])
    assert basis.index(basis[6]) == 6
    with pytest.raises(AttributeError):
        basis.in_order = 3


@pytest.mark.parametrize(
    ("orders", "message"),
    [((-1, 2), "in_order"), ((2, 1.5), "out_order"), ((2, 50), "at most 10")],
)
def test_bad_orders_are_refused(orders, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Basis(*orders)


def test_basis_and_plans_need_no_torch():
    script = (
        "import sys; from pyg_univgnn import Basis; import pyg_univgnn._algebra.plan;"
        "print(Basis(2, 1)[2], 'torch' in sys.modules)"
    )
    assert run_python(script) == "ij->i False\n"
