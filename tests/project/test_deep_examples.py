"""The examples of the deep models, at a small scale."""

import csv
import pickle
import re
import sys
from argparse import Namespace
from itertools import combinations, islice
from pathlib import Path

import networkx as nx
import pytest
import torch
from torch.testing import assert_close

from benchmarks.experiments import (
    brec,
    cycle_counting,
    graph_separation,
    shortest_paths,
    substructure_counting,
    zinc,
)
from benchmarks.experiments.deep import checkpoint, training
from benchmarks.experiments.deep.graph6 import read_graph6, to_data
from benchmarks.experiments.deep.hard_pairs import cai_furer_immerman, twisted_pairs
from benchmarks.experiments.deep.muon import orthogonalise
from benchmarks.experiments.deep.networks import NAMES
from pyg_univgnn import set_limits
from pyg_univgnn.testing import count_confused, separable

COUNTING = Path(__file__).parents[3] / "shared/data/counting"
TINY = "--graphs 12 --sizes 4 6 --width 4 --layers 1 --batch-size 5 --epochs 3"
pytestmark = pytest.mark.slow


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """The figures in each model's row of a script's report."""
    monkeypatch.setattr(torch, "set_flush_denormal", lambda _: None)  # It would outlast the test.

    def run(script, options, *paths, out="runs"):
        arguments = [*options.split(), *paths, "--out", tmp_path / out]
        monkeypatch.setattr(sys, "argv", ["script", *map(str, arguments)])
        script.main()
        rows = re.findall(
            r"^(\S*(?:G\w*N|Conv|Pairs)(?:, local)?) +([\d., ]+)",
            capsys.readouterr().out,
            re.MULTILINE,
        )
        return {name: [float(each.replace(",", "")) for each in row.split()] for name, row in rows}

    return run


def write_graph6(path, *graphs):
    path.write_bytes(b"".join(nx.to_graph6_bytes(graph, header=False) for graph in graphs))
    return path


def test_pairs_beat_message_passing_on_distances(run):
    rows = run(shortest_paths, "--graphs 200 --sizes 6 10 --width 16 --epochs 5 --batch-size 10")
    assert rows["KroneckerGNN"][0] < rows["GIN"][0] / 5


def test_the_model_of_distances_is_not_given_them(run, tmp_path):
    run(shortest_paths, f"{TINY} --models kronecker")
    (checkpoint,) = (tmp_path / "runs").iterdir()
    names = torch.load(checkpoint)["best"]
    assert "model.embedding.nodes.weight" in names
    assert not any(name.startswith("model.features.") for name in names)


def test_triangles_are_counted(run):
    rows = run(
        substructure_counting, "--graphs 1000 --width 16 --layers 2 --epochs 10 --batch-size 10"
    )
    assert rows["KroneckerGNN"][1] < rows["GIN"][1] / 3


def test_local_pairs_count_cycles(run):
    rows = run(cycle_counting, "--graphs 400 --width 16 --layers 2 --epochs 8 --batch-size 10")
    assert max(rows["WithPairs"][0], rows["KroneckerGNN, local"][0]) < rows["GIN"][0] / 2


def test_cycles_equal_those_of_a_complete_graph():
    # Through one of six nodes: choose the others in order, and halve for the two directions.
    expected = torch.tensor([10.0, 30, 60, 60])
    assert cycle_counting.count_cycles(nx.complete_graph(6)).equal(expected.expand(6, 4))


@pytest.mark.parametrize("model", NAMES)
def test_an_interrupted_run_ends_with_the_same_weights(model, run, monkeypatch, tmp_path):
    options, epochs, train_epoch = f"{TINY} --models {model}", [], training._train_epoch
    run(shortest_paths, options, out="whole")

    def fails_once(*arguments):
        epochs.append(arguments[3])
        if epochs == [0, 1]:
            raise KeyboardInterrupt
        return train_epoch(*arguments)

    monkeypatch.setattr(training, "_train_epoch", fails_once)
    with pytest.raises(KeyboardInterrupt):
        run(shortest_paths, options, out="parts")
    run(shortest_paths, options, out="parts")
    assert epochs == [0, 1, 1, 2]
    whole, parts = (
        torch.load(next((tmp_path / out).iterdir()), weights_only=True)
        for out in ("whole", "parts")
    )
    assert_close(parts["parts"][0], whole["parts"][0], rtol=0, atol=0)


def test_other_settings_do_not_resume(run, tmp_path):
    for options in ("", "--seed 1", "--lr 0.01", "--order 4", "--device cpu:0"):
        run(shortest_paths, f"{TINY} --models kronecker {options}")
    assert len(list((tmp_path / "runs").iterdir())) == 4


def test_another_version_does_not_resume(run, monkeypatch, tmp_path):
    run(shortest_paths, f"{TINY} --models gin")
    monkeypatch.setattr(checkpoint, "__version__", "0.0.1")
    run(shortest_paths, f"{TINY} --models gin")
    assert len(list((tmp_path / "runs").iterdir())) == 2


def test_a_moved_file_resumes_and_says_so(tmp_path, capsys):
    graphs = [to_data(nx.path_graph(3))]
    first, second = (
        checkpoint.Checkpoint("gin", graphs, Namespace(out=tmp_path, root=root)) for root in "ab"
    )
    first.save({"epoch": 3})
    assert second.load() == {"epoch": 3}
    assert str(first.path) in capsys.readouterr().err


def test_an_epoch_that_validates_to_nan_is_not_the_best(run, monkeypatch):
    errors = iter(torch.tensor([[torch.nan], [2.0], [3.0], [5.0]]))
    monkeypatch.setattr(training, "evaluate", lambda *_: next(errors))
    assert run(shortest_paths, f"{TINY} --models gin")["GIN"][:2] == [5, 2]


def test_zinc_learns_from_atoms_and_bonds(run, tmp_path):
    raw = tmp_path / "ZINC" / "raw"
    raw.mkdir(parents=True)
    for split in ("train", "val", "test"):
        molecules = []
        for atom, bond in zip(torch.randint(2, (40,)), torch.randint(1, 4, (40,)), strict=True):
            bonds, target = bond * (1 - torch.eye(2, dtype=torch.long)), (2.0 * atom + bond).view(1)
            molecules.append(
                {
                    "atom_type": atom.repeat(2),
                    "bond_type": bonds,
                    "logP_SA_cycle_normalized": target,
                }
            )
        (raw / f"{split}.pickle").write_bytes(pickle.dumps(molecules))
        (raw / f"{split}.index").write_text("".join(f"{place}," for place in range(40)))
    rows = run(
        zinc, "--width 16 --layers 1 --epochs 20 --batch-size 20 --lr 0.01 --root", raw.parent
    )
    assert max(rows["GIN"][0], rows["KroneckerGNN"][0]) < 0.3


def test_separation_counts_pairs_and_skips(run, tmp_path):
    hexagon, triangles = nx.cycle_graph(6), nx.disjoint_union(*[nx.cycle_graph(3)] * 2)
    graphs = (
        hexagon,
        triangles,
        hexagon,
        nx.path_graph(6),
        hexagon,
        hexagon,
        hexagon,
        nx.path_graph(9),
    )
    file = write_graph6(tmp_path / "pairs.g6", *graphs)
    rows = run(graph_separation, "--pairs consecutive --max-nodes 8 --layers 2", file)
    assert rows == {"GIN": [1, 4, 1, 0], "KroneckerGNN": [2, 4, 1, 0]}
    assert run(graph_separation, "--layers 2", file)["KroneckerGNN"] == [18, 28, 0, 0]
    assert run(graph_separation, "--layers 2 --max-nodes 8", file)["GIN"] == [6, 28, 7, 0]
    assert run(graph_separation, "--max-nodes 2", file)["GIN"] == [0, 28, 28, 0]


def test_max_nodes_alone_bounds_the_work_of_separation(run, tmp_path):
    file = write_graph6(tmp_path / "two.g6", nx.path_graph(3), nx.path_graph(4))
    with set_limits(work=1, memory=1):
        assert run(graph_separation, "--order 4 --layers 1", file)["KroneckerGNN"] == [1, 1, 0, 0]


def test_the_control_catches_a_model_that_sees_labels(run, monkeypatch, tmp_path):
    class LastCopyDiffers(torch.nn.Module):
        def forward(self, data):
            return torch.tensor([[1.0], [1.0], [2.0]])

    monkeypatch.setattr(graph_separation, "build", lambda *_: LastCopyDiffers())
    file = write_graph6(tmp_path / "two.g6", nx.path_graph(3), nx.path_graph(4))
    assert run(graph_separation, "--models gin --pairs all", file) == {"GIN": [0, 1, 0, 2]}


def test_brec_counts_separated_and_skipped_pairs_and_resumes(run, tmp_path, monkeypatch):
    hexagon, triangles = nx.cycle_graph(6), nx.disjoint_union(*[nx.cycle_graph(3)] * 2)
    graphs = hexagon, triangles, hexagon, hexagon, hexagon, nx.path_graph(9)
    file, options = (
        write_graph6(tmp_path / "pairs.g6", *graphs),
        "--max-nodes 8 --layers 2 --width 16",
    )
    monkeypatch.setattr(brec, "EPOCHS", 2)
    assert run(brec, options, file) == {"KroneckerGNN": [1, 3, 1, 0]}
    assert run(brec, f"--order 4 --state-order 3 --one-labelling {options}", file) == {
        "KroneckerGNN": [1, 3, 1, 0]
    }
    monkeypatch.setattr(brec, "examine", None)
    assert run(brec, options, file) == {"KroneckerGNN": [1, 3, 1, 0]}
    assert run(brec, f"{options} --max-nodes 6", file) == {"KroneckerGNN": [1, 3, 1, 0]}
    assert run(brec, f"{options} --max-nodes 5", file) == {"KroneckerGNN": [0, 3, 3, 0]}


def test_a_cosine_keeps_a_difference_that_relu_lets_fade(run, tmp_path, monkeypatch):
    pair = next(twisted_pairs(0, 56))
    file, options = write_graph6(tmp_path / "pair.g6", *pair), "--width 8 --dtype float64"
    monkeypatch.setattr(brec, "EPOCHS", 1)
    assert run(brec, f"{options} --one-labelling", file)["KroneckerGNN"] == [0, 1, 0, 0]
    assert run(brec, f"{options} --one-labelling --frequency 8", file)["KroneckerGNN"] == [
        1,
        1,
        0,
        0,
    ]


@pytest.mark.parametrize(
    ("statistics", "row"), [((80, 1), [1, 0]), ((80, 80), [0, 1]), ((70, float("nan")), [0, 1])]
)
def test_brec_checks_reliability(statistics, row, run, tmp_path, monkeypatch):
    monkeypatch.setattr(brec, "examine", lambda *_: statistics)
    file = write_graph6(tmp_path / "two.g6", nx.path_graph(3), nx.path_graph(4))
    assert run(brec, "", file)["KroneckerGNN"] == [row[0], 1, 0, row[1]]


def test_brec_keeps_two_files_of_one_name(run, tmp_path, monkeypatch):
    monkeypatch.setattr(brec, "examine", lambda *_: (80, 1))
    (tmp_path / "other").mkdir()
    files = (
        write_graph6(tmp_path / name, nx.path_graph(3), nx.path_graph(n))
        for n, name in enumerate(["two.g6", "other/two.g6"], 4)
    )
    assert run(brec, "", *files)["KroneckerGNN"] == [2, 2, 0, 0]


def test_generated_pairs_are_distinct():
    graphs = [to_data(first) for first, _ in islice(twisted_pairs(0, 56), 6)]
    assert len(graphs) == 6
    assert count_confused(graphs, up_to="KroneckerGNN()")["KroneckerGNN()"] == 0


def test_t_squared_of_one_varying_output():
    differences = torch.zeros(32, 16)
    differences[:, 0] = torch.tensor([2.0, 4.0]).repeat(16)
    assert brec.t_squared(differences) == pytest.approx(9 * 31 / 32)


def test_twisting_changes_the_graph_but_not_what_order_3_sees_of_it():
    a, b = (to_data(cai_furer_immerman(nx.complete_graph(4), each)) for each in (False, True))
    assert (a.num_nodes, separable(a, b), separable(a, b, order=4, state_order=3)) == (
        40,
        False,
        True,
    )


def test_graph6_as_editors_save_it(tmp_path):
    (file := tmp_path / "graphs.g6").write_bytes(b"\xef\xbb\xbf>>graph6<<Bw\r\n\r\n A_ \r\n")
    assert [len(graph.edges) for graph in read_graph6(file)] == [3, 1]


@pytest.mark.parametrize("line", ["B", "Bww", "B1", ":Bc", "~", "Bé"])
def test_a_bad_line_of_graph6_is_named(line, tmp_path):
    (file := tmp_path / "graphs.g6").write_text(f"Bw\n{line}\n", "utf-8")
    with pytest.raises(SystemExit, match="Line 2 of"):
        read_graph6(file)


def test_splits_as_spreadsheets_save_them(tmp_path):
    (file := tmp_path / "splits.csv").write_bytes(
        b"\xef\xbb\xbfid, Split \r\n1, Train\r\n,\r\n2,val\r\n  \r\n3,TEST\r\n"
    )
    assert substructure_counting.read_splits(file, 3) == ["train", "val", "test"]


@pytest.mark.parametrize("text", ["split\ntrain\nval", "a;split\n1;train\n1;val\n1;test", ""])
def test_a_bad_file_of_splits_is_named(text, tmp_path):
    (file := tmp_path / "splits.csv").write_text(text)
    with pytest.raises(SystemExit, match="column 'split'"):
        substructure_counting.read_splits(file, 3)


@pytest.mark.parametrize("seed", range(5))
def test_counts_equal_those_of_enumeration(seed):
    graph = nx.gnp_random_graph(8, 0.5, seed)
    triangles = [each for each in combinations(graph, 3) if graph.subgraph(each).size() == 3]
    fours = [sorted(dict(graph.subgraph(each).degree).values()) for each in combinations(graph, 4)]
    assert substructure_counting.count_patterns(graph).tolist() == [
        sum(degrees.count(3) for degrees in fours),
        len(triangles),
        fours.count([1, 2, 2, 3]),
        fours.count([2, 2, 3, 3]),
        sum(sum(node % 2 for node in each) == 2 for each in triangles),
    ]


@pytest.mark.skipif(not COUNTING.exists(), reason="needs the data of Chen et al.")
def test_counts_equal_the_published_labels():
    with (COUNTING / "erdos_renyi_labels.csv").open() as file:
        rows = list(csv.DictReader(file))
    for graph, row in zip(read_graph6(COUNTING / "erdos_renyi.g6"), rows, strict=True):
        labels = [float(row[name]) for name in substructure_counting.PATTERNS]
        assert substructure_counting.count_patterns(graph).tolist() == labels


@pytest.mark.parametrize("shape", [(3, 8, 16), (3, 16, 8)])
def test_a_step_of_muon_keeps_the_directions_and_evens_their_sizes(shape):
    left, values, right = torch.linalg.svd(matrices := torch.randn(shape), full_matrices=False)
    core = left.mT @ orthogonalise(matrices) @ right.mT
    assert_close(core, torch.ones_like(values).diag_embed(), rtol=0.35, atol=1e-4)
