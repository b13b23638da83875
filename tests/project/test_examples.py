import re
import sys
from importlib import import_module
from pathlib import Path

import graph_classification
import networkx as nx
import node_classification
import pytest
import torch
from helpers import run_interpreter
from torch.testing import assert_close
from torch_geometric.data import InMemoryDataset
from torch_geometric.utils import from_networkx

EXAMPLES = Path(__file__).parents[2] / "examples"
SCRIPTS = sorted(path.name for path in EXAMPLES.glob("*.py") if "__main__" in path.read_text())
pytestmark = pytest.mark.slow


def run(script, *arguments):
    return run_interpreter(EXAMPLES / script, *arguments)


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


@pytest.mark.parametrize("script", SCRIPTS)
def test_help(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, "--help"])
    with pytest.raises(SystemExit, match="0"):
        import_module(script.removesuffix(".py")).main()
    assert "--seed" in capsys.readouterr().out


def test_order_3_counts_triangles_and_message_passing_guesses():
    report = run("triangle_counting.py", "--sizes", 12, "--graphs", 160, "--batch-size", 16)
    assert 0.99 < score(report, "GINConv") < 1.1
    assert 0.99 < score(report, "UniversalConv(order=2)") < 1.1
    assert score(report, "UniversalConv(order=3)") < 0.1
    assert score(report, "KroneckerConv") < 0.1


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


def test_large_graph_is_classified_through_subgraphs():
    options = "--nodes 3600 --roots 200 --max-nodes 20 --width 16 --budget 5000 --epochs 12"
    report = run("large_graph.py", *options.split())
    assert score(report, "commonest class") < 45
    assert score(report, "UniversalConv") > 85


@pytest.mark.parametrize(
    ("script", "network"),
    [("set_function.py", "orders 1 and 2"), ("hypergraph_function.py", "order 2")],
)
def test_sets_and_hypergraphs_beat_the_trivial_baseline(script, network):
    report = run(script)
    assert score(report, network) < score(report, "baseline") / 3
