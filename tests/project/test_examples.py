import ast
import os
import re
import runpy
import shutil
import sys
import warnings
from pathlib import Path

import node_classification
import pytest
import torch
from helpers import run_interpreter
from torch.testing import assert_close
from torch_geometric.data import InMemoryDataset
from torch_geometric.utils import from_networkx

from benchmarks.experiments import graph_classification

nx = pytest.importorskip("networkx")

EXAMPLES = Path(__file__).parents[2] / "examples"
SCRIPTS = sorted(EXAMPLES.rglob("*.py"))
OPTIONAL = "lightning", "matplotlib", "networkx", "rdkit", "scipy"
pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A copy of an example, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return lambda script, *given: run_interpreter(shutil.copy(EXAMPLES / script, tmp_path), *given)


def score(report, name):
    return float(re.search(rf"^{re.escape(name)} +([\d.]+)", report, re.MULTILINE)[1])


def write_tu_dataset(root, name, graphs, labels):
    raw = root / name / "raw"
    raw.mkdir(parents=True)
    edges = nx.disjoint_union_all(graphs).to_directed().edges
    files = {
        "A": [f"{source + 1}, {target + 1}" for source, target in edges],
        "graph_indicator": [place + 1 for place, graph in enumerate(graphs) for _ in graph],
        "graph_labels": labels,
    }
    for suffix, lines in files.items():
        (raw / f"{name}_{suffix}.txt").write_text("".join(f"{line}\n" for line in lines))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: str(path.relative_to(EXAMPLES)))
def test_help(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script.name, "--help"])
    try:
        with pytest.raises(SystemExit, match="0"):
            runpy.run_path(str(script), run_name="__main__")
    except ModuleNotFoundError as error:
        if (package := error.name.partition(".")[0]) in OPTIONAL:
            pytest.importorskip(package)
        raise
    assert ("--help" if script.stem == "angles" else "--seed") in capsys.readouterr().out


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_an_example_imports_nothing_else_of_the_checkout(script):
    nodes = list(ast.walk(ast.parse(script.read_text())))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
    own = {"benchmarks", "examples", "molecules", *(path.stem for path in SCRIPTS)}
    assert {name.split(".")[0] for name in modules} & (own | {"pyg_univgnn"}) == {"pyg_univgnn"}


def test_links_of_a_file_are_predicted_better_than_by_common_neighbours(run, tmp_path):
    pytest.importorskip("scipy")
    graph = nx.watts_strogatz_graph(300, 4, 0.1, seed=0)
    nx.write_edgelist(nx.relabel_nodes(graph, lambda i: 7 * i + 1), tmp_path / "e", "#", ",", False)
    report = run("link_prediction.py", "--file", "e", "--delimiter", ",", "--epochs", 3)
    assert score(report, "KroneckerGNN") > score(report, "common neighbours") + 5 > 70


def test_lightning_resumes_and_learns(monkeypatch, capsys, caplog, tmp_path):
    pytest.importorskip("lightning")
    errors = []
    for epochs in 1, 8:
        options = f"--graphs 90 --lr 0.01 --epochs {epochs} --out {tmp_path}".split()
        monkeypatch.setattr(sys, "argv", ["script", *options])
        monkeypatch.setattr(os, "environ", os.environ.copy())  # Lightning leaves its seed there.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Lightning's advice.
            runpy.run_path(str(EXAMPLES / "lightning_training.py"), run_name="__main__")
        errors.append(float(capsys.readouterr().out.split()[-1]))
        assert ("Restored all states" in caplog.text) == (epochs > 1)
    assert errors[1] < errors[0] / 2


def test_order_3_counts_triangles_and_message_passing_guesses(run):
    report = run("triangle_counting.py", "--sizes", 12, "--graphs", 160, "--batch-size", 16)
    assert 0.99 < score(report, "GINConv") < 1.1
    assert 0.99 < score(report, "UniversalConv(order=2)") < 1.1
    assert score(report, "UniversalConv(order=3)") < 0.1
    assert score(report, "WithPairs(GINConv)") < 0.1


def test_node_classification_learns_planted_classes(monkeypatch, capsys):
    graph = from_networkx(nx.planted_partition_graph(3, 40, 0.1, 0.005, seed=0))
    graph.y, part = torch.arange(120) // 40, torch.arange(120) % 4
    graph.x = (torch.rand(120, 30) < 0.1 + 0.3 * (torch.arange(30) % 3 == graph.y[:, None])).float()
    graph.train_mask, graph.val_mask, graph.test_mask = part == 0, part == 1, part > 1

    def planted(root, name, transform):
        dataset = InMemoryDataset(transform=transform)
        dataset.data, dataset.slices = graph, None
        return dataset

    monkeypatch.setattr(node_classification, "Planetoid", planted)
    monkeypatch.setattr(torch, "set_flush_denormal", lambda _: None)  # It would outlast the test.
    monkeypatch.setattr(sys, "argv", ["script", "--runs", "1", "--epochs", "40"])
    node_classification.main()
    report = capsys.readouterr().out
    assert all(score(report, name) > 80 for name in node_classification.NAMES.values())


@pytest.fixture
def classify(tmp_path, monkeypatch, capsys):
    """The report on paths and wheels, which have no features."""
    graphs = [shape(n) for n in list(range(6, 11)) * 3 for shape in (nx.path_graph, nx.wheel_graph)]
    write_tu_dataset(tmp_path, "SHAPES", graphs, [0, 1] * 15)

    def classify(options, out="runs"):
        options = f"--dataset SHAPES --folds 3 --runs 1 --batch-size 5 {options}".split()
        paths = ["--root", str(tmp_path), "--out", str(tmp_path / out)]
        monkeypatch.setattr(sys, "argv", ["script", *options, *paths])
        graph_classification.main()
        return capsys.readouterr().out

    return classify


def test_graph_classification_learns_a_featureless_dataset(classify):
    report = classify("--epochs 40 --lr 0.01")
    assert all(score(report, name) >= 90 for name in ("GINConv", "UniversalConv", "UniversalGNN"))


def test_deep_models_classify_graphs(classify):
    report = classify("--models kronecker ign ppgn --order 3 --epochs 20")
    assert all(score(report, name) >= 90 for name in ("KroneckerGNN", "IGN", "PPGN"))


def test_interrupted_classification_ends_with_the_same_weights(classify, monkeypatch, tmp_path):
    options, calls, train = "--models gin --epochs 3", [], graph_classification.train
    report = classify(options, "whole")

    def fails_once(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise KeyboardInterrupt
        train(*arguments)

    monkeypatch.setattr(graph_classification, "train", fails_once)
    with pytest.raises(KeyboardInterrupt):
        classify(options, "parts")
    assert classify(options, "parts") == report
    assert len(calls) == 4
    files = (next((tmp_path / out).iterdir()) for out in ("whole", "parts"))
    assert_close(*(torch.load(file, weights_only=True)["model"] for file in files), rtol=0, atol=0)


def test_large_graph_is_classified_through_subgraphs(run):
    options = "--nodes 3600 --roots 200 --max-nodes 20 --width 16 --budget 5000 --epochs 12"
    report = run("large_graph.py", *options.split())
    assert score(report, "commonest class") < 45
    assert score(report, "UniversalConv") > 85


@pytest.mark.parametrize(
    ("script", "network"),
    [("set_function.py", "orders 1 and 2"), ("hypergraph_function.py", "order 2")],
)
def test_sets_and_hypergraphs_beat_the_trivial_baseline(script, network, run):
    report = run(script)
    assert score(report, network) < score(report, "baseline") / 3
