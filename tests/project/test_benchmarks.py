"""The benchmark compares like with like. Nothing here is timed."""

import sys

import pytest
import torch

from benchmarks import cases
from benchmarks.contenders import packed, stored
from benchmarks.measure import Figures, check_agreement, peak_growth
from benchmarks.report import Result, target_row
from benchmarks.workloads import dense_graphs
from pyg_univgnn.nn import EquivariantLinear

SIZES = [5, 1, 3]


@pytest.mark.parametrize("out_order", [0, 1, 2])
def test_the_padded_layer_agrees(out_order):
    contenders = cases.hidden(SIZES, out_order)
    assert contenders["padded"].comparable is not None
    check_agreement(contenders)


def test_a_rival_with_one_other_weight_is_rejected():
    layer, other, graphs = EquivariantLinear(2, 2), EquivariantLinear(2, 2), dense_graphs(SIZES, 2)
    other.load_state_dict(layer.state_dict())
    check_agreement({"ours": packed(layer, graphs), "rival": stored(other, graphs)})
    other.weight.data[0, 0, 0] += 0.1
    with pytest.raises(AssertionError, match="rival computes something else"):
        check_agreement({"ours": packed(layer, graphs), "rival": stored(other, graphs)})


def test_a_wrong_weight_gradient_is_rejected():
    contenders = cases.hidden(SIZES)
    step = contenders["ours"].step
    contenders["ours"] = contenders["ours"]._replace(step=lambda: [*step()[:-1], 0 * step()[-1]])
    with pytest.raises(AssertionError, match="padded computes something else"):
        check_agreement(contenders)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_counts_what_a_step_has_freed():
    assert peak_growth(lambda: torch.ones(25_000_000).sum(), "cpu") > 90e6


@pytest.mark.parametrize(
    ("target", "ending"),
    [
        (cases.at_most(4, "rival"), "| 3.00 (2.00 to 5.00) | at most 4 | met |"),
        (cases.at_most(2, "rival"), "| 3.00 (2.00 to 5.00) | at most 2 | **missed** |"),
        (cases.faster(5, "rival"), "| 0.33 (0.20 to 0.50) | at least 5 | **missed** |"),
        (cases.under(600), "| 700 | at most 600 | **missed** |"),
    ],
)
def test_targets_are_judged_on_the_median_of_each_rounds_ratio(target, ending):
    figures = {"ours": Figures([2, 30, 5], 700_000_000), "rival": Figures([1, 10, 1], 0)}
    assert target_row(Result(cases.Case("work", dict), figures), target).endswith(ending)
