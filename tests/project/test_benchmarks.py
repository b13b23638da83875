"""The benchmark compares like with like. Nothing here is timed."""

import sys
from functools import partial

import pytest
import torch

from benchmarks import cases, links, local
from benchmarks.contenders import packed, stored
from benchmarks.measure import Figures, check_agreement, peak_growth
from benchmarks.report import Result, target_row
from benchmarks.workloads import dense_graphs
from pyg_univgnn.nn import EquivariantLinear
from pyg_univgnn.ops import support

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


def test_each_step_on_one_mesh_finds_its_pairs_again(monkeypatch):
    hops, search = [], support._build
    monkeypatch.setattr(support, "_build", lambda *args: hops.append(args[2]) or search(*args))
    step = local.beside_gine(partial(local.mesh, 25))["ours"].step
    step()
    step()
    assert hops.count(2) == 2


def test_each_step_around_a_hub_finds_its_pairs_again(monkeypatch):
    hops, search = [], support._build
    monkeypatch.setattr(support, "_build", lambda *args: hops.append(args[2]) or search(*args))
    step = links.around_hub(20, "edges").step
    assert all(each.isfinite().all() for each in step() + step())
    assert hops.count(2) == 2


def test_peptides_are_read_as_editors_save_them(tmp_path):
    pytest.importorskip("rdkit")
    (file := tmp_path / "two.smi").write_bytes(b"\xef\xbb\xbfCCO\r\n\r\n c1ccccc1 \r\n")
    assert [graph.num_edges for graph in local.read_smiles(file)] == [4, 12]
    file.write_text("CCO\nsmiles\n")
    with pytest.raises(SystemExit, match="'smiles'"):
        local.read_smiles(file)
