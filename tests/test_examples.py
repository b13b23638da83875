import re
from pathlib import Path

import networkx as nx
import pytest
from helpers import run_interpreter

EXAMPLES = Path(__file__).parents[1] / "examples"
SCRIPTS = sorted(path.name for path in EXAMPLES.glob("*.py") if "__main__" in path.read_text())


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
def test_help(script):
    assert "--seed" in run(script, "--help")


def test_order_3_counts_triangles_and_message_passing_guesses():
    report = run("triangle_counting.py", "--sizes", 12, "--graphs", 160, "--batch-size", 16)
    assert 0.99 < score(report, "GINConv") < 1.1
    assert 0.99 < score(report, "UniversalConv(order=2)") < 1.1
    assert score(report, "UniversalConv(order=3)") < 0.1


def test_graph_classification_learns_a_featureless_dataset(tmp_path):
    graphs = [shape(n) for n in list(range(6, 11)) * 3 for shape in (nx.path_graph, nx.wheel_graph)]
    write_tu_dataset(tmp_path, "SHAPES", graphs, [0, 1] * 15)
    options = "--dataset SHAPES --folds 3 --runs 1 --epochs 40 --batch-size 5 --lr 0.01"
    report = run("graph_classification.py", "--root", tmp_path, *options.split())
    assert all(score(report, name) >= 90 for name in ("GINConv", "UniversalConv", "UniversalGNN"))


def test_large_graph_is_classified_through_subgraphs():
    options = "--nodes 3600 --roots 200 --max-nodes 20 --width 16 --budget 5000"
    report = run("large_graph.py", *options.split())
    assert score(report, "commonest class") < 45
    assert score(report, "UniversalConv") > 75


@pytest.mark.parametrize(
    ("script", "network"),
    [("set_function.py", "orders 1 and 2"), ("hypergraph_function.py", "order 2")],
)
def test_sets_and_hypergraphs_beat_the_trivial_baseline(script, network):
    report = run(script)
    assert score(report, network) < score(report, "baseline") / 3
