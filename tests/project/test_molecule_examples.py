"""The examples on molecules, at a small scale and on made-up targets."""

import gzip
import json
import re
import sys
from importlib import import_module
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from molecules import angles, qm7, zinc
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.utils import from_smiles

pytestmark = pytest.mark.slow
SMALL = "--width 8 --layers 2 --batch-size 8 --lr 0.02 --weight-decay 0"
TIMED = SMALL if hasattr(torch.optim, "Muon") else f"{SMALL} --optimizer adamw"
RINGS = "C1CC1", "C1CCC1", "C1CCCC1", "C1CCCCC1", "c1ccccc1", "c1ccncc1", "C1CCOC1", "C1CCNC1"


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.setattr(torch, "set_flush_denormal", lambda _: None)  # It would outlast the test.

    def run(script, options="", *paths):
        if hasattr(script, "time"):  # A step takes a second.
            monkeypatch.setattr(script, "time", SimpleNamespace(monotonic=count().__next__))
        monkeypatch.setattr(sys, "argv", ["script", *options.split(), *map(str, paths)])
        script.main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def moleculenet():
    pytest.importorskip("rdkit")
    return import_module("molecules.moleculenet")


def figure(report, name):
    return float(re.search(rf"^{name}: ([\d.]+)", report, re.MULTILINE)[1])


def chain(n):
    """Its target is its number of atoms of one kind."""
    x, bonds = torch.randint(2, (n, 1)), torch.stack([torch.arange(n - 1), torch.arange(1, n)])
    return Data(x, torch.cat([bonds, bonds.flip(0)], 1), torch.ones(2 * n - 2).long(), x.sum(0) / 1)


@pytest.fixture
def chains(monkeypatch):
    molecules = [chain(3 + place % 6) for place in range(48)]
    monkeypatch.setattr(zinc, "ZINC", lambda *_, **__: molecules)
    return torch.cat([each.y for each in molecules]).std()


@pytest.mark.parametrize("model", ["kronecker", "gine"])
def test_zinc_learns(model, run, chains):
    report = run(zinc, f"{TIMED} --model {model} --minutes 5 --members 1")
    assert figure(report, "test MAE") < chains / 2


def test_zinc_stops_on_time_and_keeps_the_weights_that_validate_best(run, chains):
    report = run(zinc, f"{TIMED} --minutes 0.5 --members 1")
    minutes, errors = zip(*re.findall(r"([\d.]+) minutes: ([\d.]+)", report), strict=True)
    assert minutes[-1] == "0.5"
    assert figure(report, "validation MAE") == min(map(float, errors))


def test_zinc_shares_the_time_among_its_members(run, chains):
    report = run(zinc, f"{TIMED} --minutes 1")
    minutes = re.findall(r"([\d.]+) minutes", report)
    assert (max(minutes), report.count("epoch 1,")) == ("0.5", 2)


def test_zinc_averages_predictions_and_not_errors():
    class Constant(torch.nn.Module):
        def __init__(self, value):
            super().__init__()
            self.value = value

        def forward(self, *_, **__):
            return torch.full((1, 1), self.value)

    graphs = [chain(3).update({"y": torch.ones(1, 1), "unit": torch.tensor(3.0)})]
    error = zinc.evaluate([Constant(0.0), Constant(3.0)], graphs, SimpleNamespace(device="cpu"))
    assert error == 1.5


def diatomics(folder, lengths, **changes):
    rows = [{"z": [6, 8], "pos": [[0, 0, 0], [r, 0, 0]], "y": r - 100} for r in lengths.tolist()]
    rows[2] |= changes
    with gzip.open(folder / "molecules.gz", "wt") as file:
        file.write("\n".join(map(json.dumps, rows)))
    return folder / "molecules.gz"


@pytest.mark.parametrize("model", ["kronecker", "schnet"])
def test_qm7_learns_from_distances(model, run, tmp_path):
    lengths, options = 1 + torch.rand(60), f"{TIMED} --model {model} --training 40 --minutes 5"
    assert figure(run(qm7, options, diatomics(tmp_path, lengths)), "test MAE") < lengths.std() / 2


@pytest.mark.parametrize(
    "changes",
    [
        {"y": torch.inf},
        {"y": "n/a"},
        {"y": [1, 2]},
        {"z": [6, 7.5]},
        {"z": ["C", "O"]},
        {"z": 6},
        {"pos": [[0, 0, 0], [None, 0, 0]]},
        {"pos": [[0, 0, 0], [1, 0]]},
        {"z": [6]},
        {"z": [6, 35]},
        {"z": [0, 8]},
        {"z": [], "pos": []},
        {"pos": [[0, 0], [1, 0]]},
        {"pos": [[0, 0, 0], [torch.nan, 0, 0]]},
    ],
    ids=str,
)
def test_qm7_names_a_molecule_that_it_cannot_use(changes, tmp_path):
    with pytest.raises(SystemExit, match="molecule 3 needs"):
        qm7.load(diatomics(tmp_path, torch.ones(10), **changes), 8)


@pytest.mark.parametrize(
    ("line", "cause"),
    [("z,pos,y", "Expecting value"), ('{"z": [1], "y": 0}', "KeyError.'pos'"), ("[1]", "list")],
)
def test_qm7_names_a_line_that_is_no_molecule(line, cause, tmp_path):
    (file := tmp_path / "molecules.gz").write_bytes(gzip.compress(f"\n{line}\n".encode()))
    with pytest.raises(SystemExit, match=f"line 2, .*{cause}"):
        qm7.load(file, 8)


@pytest.mark.parametrize(
    "content", [None, b"{}", gzip.compress(b"{}", mtime=0)[:-9], gzip.compress(b"\xff", mtime=0)]
)
def test_qm7_names_a_file_that_it_cannot_read(content, tmp_path):
    if content:
        (tmp_path / "molecules.gz").write_bytes(content)
    with pytest.raises(SystemExit, match=r"Cannot read .*molecules\.gz"):
        qm7.load(tmp_path / "molecules.gz", 8)


@pytest.mark.parametrize("missing", [None, torch.nan])
def test_qm7_leaves_out_a_missing_energy(missing, tmp_path, capsys):
    splits = qm7.load(diatomics(tmp_path, torch.arange(1, 11), y=missing), 6)
    graphs = [graph for split in splits for graph in split]
    assert sorted(int(graph.pos[1, 0]) for graph in graphs) == [1, 2, *range(4, 11)]
    assert all(graph.y.isfinite() for graph in graphs)
    assert "1 of 10 molecules have no y" in capsys.readouterr().out


@pytest.mark.parametrize("training", [1, 8])
def test_qm7_takes_energies_that_do_not_vary(training, tmp_path):
    splits = qm7.load(diatomics(tmp_path, torch.ones(10), z=[6.0, 8.0]), training)
    assert_close(torch.cat([graph.y for split in splits for graph in split]), torch.zeros(10, 1))


def test_qm7_reads_whole_coordinates_as_floats(tmp_path):
    train, _, _ = qm7.load(diatomics(tmp_path, torch.arange(1, 11)), 8)
    assert {each.pos.dtype for each in train} == {torch.float32}


def test_the_forces_of_the_qm7_model_turn_with_the_molecule_and_fit_its_energy():
    model, z, batch = (
        qm7.Kronecker(8, 2).double(),
        torch.tensor([6, 1, 1, 8, 7]),
        torch.arange(5) // 3,
    )
    pos = torch.randn(5, 3, dtype=torch.float64, requires_grad=True)
    turn = torch.linalg.qr(torch.randn(3, 3, dtype=torch.float64)).Q
    energies = [model(z, each, batch) for each in (pos, pos @ turn)]
    assert_close(*energies)
    assert_close(*(torch.autograd.grad(each.sum(), pos) for each in energies))
    assert torch.autograd.gradcheck(lambda pos: model(z, pos, batch), [pos], atol=1e-8, rtol=1e-5)


def test_only_the_product_tells_the_octahedra_apart(run):
    rows = {name: gaps for name, *gaps in map(str.split, run(angles).splitlines()[1:])}
    assert max(map(float, [*rows["SchNet"], rows["KroneckerGNN"][1]])) < 1e-12
    assert float(rows["KroneckerGNN"][0]) > 1e-5


def labelled(label):
    sides = "", "O", "OCC(O)", "CCC", "OCC(O)C(O)"
    smiles = [f"{side}{a}{b}" for a in RINGS for b in RINGS[:3] for side in sides]
    return [from_smiles(each).update({"y": torch.tensor([label(each)])}) for each in smiles]


def test_a_chiral_molecule_is_the_same_however_it_is_written(moleculenet):
    alanines = "N[C@@H](C)C(=O)O", "C[C@H](N)C(=O)O", "N[C@H](C)C(=O)O"
    left, rewritten, right = (moleculenet.encode(each, torch.zeros(1, 1)).x for each in alanines)
    assert left.equal(rewritten)
    assert not left.equal(right)


def test_no_scaffold_is_in_two_splits(moleculenet):
    molecules = labelled(lambda _: [0.0])
    for place, each in enumerate(molecules):
        each.y += place
    splits = [[int(each.y) for each in part] for part in moleculenet.split_by_scaffold(molecules)]
    assert sorted(place for part in splits for place in part) == list(range(120))
    assert [len(part) for part in splits] == [95, 10, 15]
    assert sum(len({place // 5 for place in part}) for part in splits) == 24


def test_of_scaffolds_that_are_equally_common_the_first_are_held_out(moleculenet):
    rings = [from_smiles(f"C1C{'C' * n}C1").update({"y": torch.tensor(n)}) for n in range(10)]
    _, val, test = moleculenet.split_by_scaffold(rings)
    assert [int(each.y) for each in val + test] == [1, 0]


def test_a_split_of_one_class_is_refused(moleculenet, run, monkeypatch):
    molecules = labelled(lambda smiles: [float("n" in smiles)])
    monkeypatch.setattr(moleculenet, "MoleculeNet", lambda *_: molecules)
    with pytest.raises(SystemExit, match="one class only"):
        run(moleculenet, f"any {SMALL}")


@pytest.mark.parametrize("model", ["kronecker", "gine"])
def test_moleculenet_learns_numbers_and_classes_with_missing_labels(
    model, moleculenet, run, monkeypatch
):
    # All of 8 ReLUs in GINE's head may die.
    options = f"any {SMALL} --width 16 --model {model} --epochs 8 --seeds 0"
    counts = labelled(lambda smiles: [10.0 + smiles.count("O")])
    monkeypatch.setattr(moleculenet, "MoleculeNet", lambda *_: counts)
    assert figure(run(moleculenet, options), "test rmse") < 0.6
    classes = labelled(lambda s: [float("O" in s), float("N" in s) if len(s) % 2 else torch.nan])
    monkeypatch.setattr(moleculenet, "MoleculeNet", lambda *_: classes)
    assert figure(run(moleculenet, options), "test roc_auc") > 0.9


def test_roc_auc_counts_a_tie_as_half(moleculenet):
    out, y = torch.tensor([1.0, 1, 3, 0, 9]), torch.tensor([1, 0, 1, 0, torch.nan])
    assert moleculenet.roc_auc(out, y) == 3.5 / 4


def test_a_prediction_of_nan_is_not_taken_for_a_missing_label(moleculenet):
    out, y = torch.tensor([1.0, 0, torch.nan]), torch.tensor([1.0, 0, 1])
    assert moleculenet.rmse(out, y).isnan()
    assert moleculenet.roc_auc(out, y).isnan()


def test_a_batch_without_labels_leaves_the_weights_alone(moleculenet):
    model = moleculenet.kronecker(4, 1, 1)
    before = [weight.clone() for weight in model.parameters()]
    options = {"batch_size": 1, "epochs": 1, "lr": 0.1, "weight_decay": 0.5, "device": "cpu"}
    graphs = [moleculenet.encode("CCO", torch.tensor([[torch.nan]]))]
    moleculenet.fit(model, graphs, False, SimpleNamespace(**options))
    assert_close(list(model.parameters()), before, rtol=0, atol=0)


def test_moleculenet_predicts_a_constant_and_counts_the_tasks(moleculenet, run, monkeypatch):
    molecules = labelled(lambda _: [7.0, torch.nan])
    monkeypatch.setattr(moleculenet, "MoleculeNet", lambda *_: molecules)
    report = run(moleculenet, f"any {SMALL} --epochs 1 --seeds 0")
    assert figure(report, "test rmse") == 0
    assert "over 1 of 2 tasks" in report


@pytest.mark.parametrize(("label", "cause"), [(torch.nan, "no task has"), (torch.inf, "infinite")])
def test_moleculenet_refuses_labels_that_it_cannot_use(label, cause, moleculenet, run, monkeypatch):
    monkeypatch.setattr(moleculenet, "MoleculeNet", lambda *_: labelled(lambda _: [label]))
    with pytest.raises(SystemExit, match=cause):
        run(moleculenet, f"any {SMALL} --epochs 1 --seeds 0")


@pytest.fixture
def recipe():
    """The predictions of the docs' recipe, when it is trained on the given targets."""
    pytest.importorskip("rdkit")
    page = (Path(__file__).parents[2] / "docs/molecules.md").read_text("utf-8")
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[:2])

    def recipe(targets):
        exec(re.sub(r"(?m)^(targets =|assert) .*", "", code), names := {"targets": targets})
        batch = names["Batch"].from_data_list(names["graphs"])
        return names["predict"](names["model"], batch).detach() * names["unit"] + names["centre"]

    return recipe


def test_the_recipe_fits_the_known_targets_when_most_are_missing(recipe):
    unknown = {"C" * n + "N": torch.nan for n in range(70)}
    predictions = recipe({"CCO": 1.0, "c1ccccc1": 4.0, "C": 2.0} | unknown)
    assert_close(predictions[:3, 0], torch.tensor([1.0, 4, 2]), rtol=0, atol=0.05)
    assert predictions.isfinite().all()


def test_the_recipe_fits_tasks_with_gaps_a_constant_and_a_single_value(recipe):
    targets = {"CCO": [1, None, 5, None], "c1ccccc1": [4, 20, 5, 9], "C": [None, 10, 5, None]}
    predictions = recipe(targets)
    assert_close(predictions[:2, 0], torch.tensor([1.0, 4]), rtol=0.02, atol=0.05)
    assert_close(predictions[1:, 1], torch.tensor([20.0, 10]), rtol=0.02, atol=0.05)
    assert predictions[:, 2:].tolist() == [[5, 9]] * 3


@pytest.mark.parametrize("values", [(None, torch.nan), (1.0, torch.inf)])
def test_the_recipe_refuses_targets_that_it_cannot_scale(values, recipe):
    with pytest.raises(ValueError, match="at least one known value"):
        recipe(dict(zip(["C", "CC"], values, strict=True)))
