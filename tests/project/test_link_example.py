"""The example of link prediction, and its baselines."""

import gzip
import random
import re
import sys

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.utils import from_networkx

pytest.importorskip("networkx")
pytest.importorskip("scipy")

import link_prediction as example
import networkx as nx

from benchmarks.experiments import link_prediction
from benchmarks.experiments.links.graphs import read_edge_list
from benchmarks.experiments.links.heuristics import shared_neighbours
from benchmarks.experiments.links.seal import subgraphs

EDGES = list(nx.watts_strogatz_graph(40, 6, 0.2, seed=0).edges)
SHUFFLED = random.Random(0).sample(range(120), 120)
INDICES = {
    "from 0": range(120),
    "from 1": range(1, 121),
    "filtered": range(0, 360, 3),
    "shuffled": SHUFFLED,
    "concatenated": [*range(40)] * 3,
    "concatenated and shuffled": [place % 90 for place in SHUFFLED],
}


@pytest.mark.slow
def test_pairs_find_the_links_of_a_grid_which_has_no_common_neighbours(
    tmp_path, monkeypatch, capsys
):
    grid = nx.convert_node_labels_to_integers(nx.grid_2d_graph(14, 14))
    nx.write_edgelist(grid, tmp_path / "grid.txt", data=False)
    options = ["--file", str(tmp_path / "grid.txt"), "--epochs", "4", "--runs", "1"]
    monkeypatch.setattr(sys, "argv", ["script", *options])
    monkeypatch.setattr(torch, "set_flush_denormal", lambda _: None)  # It would outlast the test.
    link_prediction.main()
    rows = re.findall(r"^(\D+?) +([\d.]+) ±", capsys.readouterr().out, re.MULTILINE)
    auc = {name: float(figure) for name, figure in rows}
    assert list(auc) == list(link_prediction.NAMES.values())
    assert auc["common neighbours"] <= 50
    assert min(auc["KroneckerGNN"], auc["SEAL"]) > 85


def test_heuristics_equal_those_of_networkx():
    graph = nx.gnm_random_graph(20, 50, seed=0)
    data, asked = from_networkx(graph), list(nx.non_edges(graph))
    data.edge_label_index = torch.tensor(asked).T
    counts = [len(list(nx.common_neighbors(graph, *each))) for each in asked]
    assert shared_neighbours(data, 0).tolist() == counts
    shares = [share for *_, share in nx.resource_allocation_index(graph, asked)]
    assert shared_neighbours(data, -1).tolist() == pytest.approx(shares)


def test_seal_labels_nodes_by_their_two_distances():
    graph = nx.empty_graph(7)
    graph.add_edges_from([(0, 1), (0, 2), (2, 1), (0, 3), (3, 4), (4, 1), (1, 5), (5, 6)])
    links = {"edge_label_index": torch.tensor([[0], [1]]), "edge_label": torch.ones(1)}
    (around,) = subgraphs(from_networkx(graph).update(links), hops=1)
    assert around.ids.tolist() == [0, 1, 2, 3, 4, 5]
    assert around.z.tolist() == [1, 1, 2, 3, 3, 0]
    assert around.num_edges == 12


def test_the_metrics():
    scores = torch.cat([torch.tensor([250.0, 100.5, 100, -1]), torch.arange(200.0)])
    found = link_prediction.evaluate(lambda _: scores, Data(edge_label=torch.arange(204) < 4))
    assert found == pytest.approx({"auc": (200 + 101 + 100.5) / 8, "hits": 50})


def test_edge_lists(tmp_path):
    path = tmp_path / "edges.txt"
    path.write_bytes(
        b"\xef\xbb\xbf# a comment\r\n10 70 0.5\r\n\r\n70\t10 1\r\n30 70 2\r\n30 30 1\r\n"
    )
    assert read_edge_list(path).edge_index.tolist() == [[0, 1, 2, 2], [2, 2, 0, 1]]
    assert read_edge_list(path, nodes=80).num_nodes == 80
    with pytest.raises(SystemExit, match="expected 0 to 69"):
        read_edge_list(path, nodes=70)
    path.write_text("1,2\n")
    assert read_edge_list(path, ",").num_edges == 2
    with pytest.raises(SystemExit, match="--delimiter"):
        read_edge_list(path)


@pytest.fixture(params=[example, link_prediction], ids=["example", "experiment"])
def read(request, tmp_path, monkeypatch):
    """The edges that the script splits, given the rows of a file and its options."""

    class Reached(Exception):
        pass

    def stop(graph):
        raise Reached(graph)

    monkeypatch.setattr(request.param, "RandomLinkSplit", lambda *_, **__: stop)
    monkeypatch.setattr(torch, "set_flush_denormal", lambda _: None)  # It would outlast the test.

    def read(rows, delimiter=" ", options="", name="edges"):
        text = "".join(delimiter.join(map(str, row)) + "\n" for row in rows).encode()
        (tmp_path / name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
        given = [*options.split(), *([] if delimiter.isspace() else ["--delimiter", delimiter])]
        monkeypatch.setattr(sys, "argv", ["script", "--file", str(tmp_path / name), *given])
        with pytest.raises(Reached) as caught:
            request.param.main()
        return {(i, j) for i, j in caught.value.args[0].edge_index.T.tolist() if i < j}

    return read


def indexed(index):
    return [(place, *edge) for place, edge in zip(index, EDGES, strict=True)]


@pytest.mark.parametrize("delimiter", [" ", "\t", ",", ";"])
@pytest.mark.parametrize("index", INDICES)
def test_an_index_without_a_header_is_never_read_as_ids(read, index, delimiter):
    rows = indexed(INDICES[index])
    with pytest.raises(SystemExit, match=r"line 1: .*--columns 2 3 if the first is an index"):
        read(rows, delimiter)
    assert read(rows, delimiter, "--columns 2 3") == set(EDGES)


@pytest.mark.parametrize("delimiter", [" ", "\t", ","])
@pytest.mark.parametrize("header", [("", "source", "target"), ("", 0, 1), ('""', '"u"', '"v"')])
def test_an_index_under_a_header_is_skipped(read, header, delimiter):
    assert read([header, *indexed(range(120))], delimiter) == set(EDGES)


def test_an_index_is_found_though_many_ids_are_missing(read):
    rows = [(place, i, j if place % 4 else "#N/A") for place, i, j in indexed(range(120))]
    with pytest.raises(SystemExit, match="--columns 2 3"):
        read(rows, ",")


def test_a_header_of_numbers_is_no_edge(read):
    rows = [("", 0, 1, 2), *((place, i + 2, j + 2, 1) for place, i, j in indexed(range(120)))]
    assert read(rows, ",", "--columns 2 3") == set(EDGES)


@pytest.mark.parametrize("header", [("id", "u", "v"), ("u", "v"), ("# ", "u", "v")], ids=str)
def test_a_header_that_does_not_settle_the_columns_asks_for_them(read, header):
    rows = [header, *indexed(range(120))]
    with pytest.raises(SystemExit, match="--columns 2 3"):
        read(rows, ",")
    assert read(rows, ",", "--columns 2 3") == set(EDGES)


@pytest.mark.parametrize("delimiter", ["\t", ","])
@pytest.mark.parametrize("cell", ["#DIV/0!", "#N/A", "#REF!", "#NAME?", "#NV", "####", "", "1.5"])
@pytest.mark.parametrize("line", [1, 7])
def test_a_cell_that_is_no_id_is_named(read, line, cell, delimiter):
    rows = [(*edge, 1) for edge in EDGES]
    rows[line - 1] = cell, 3, 1
    with pytest.raises(SystemExit, match=rf"line {line}: .*'{re.escape(cell[:3])}"):
        read(rows, delimiter)


@pytest.mark.parametrize(
    "rest", [[1], [1, 2, 5], [0.5, 1.0], ["{}", "{'weight': 2}"], ["#N/A", 2], ["# why", ""]]
)
def test_weights_and_comments_are_ignored(read, rest):
    comments = [["# 40 nodes"], ["#Nodes", 40], ["#1", 2], ["#####"], ["% sym"], []]
    rows = [(*edge, rest[place % len(rest)]) for place, edge in enumerate(EDGES)]
    assert read(comments + rows) == read(rows, name="edges.gz") == set(EDGES)


def test_edges_as_spreadsheets_save_them(read):
    rows = [(f'"{i}"', f" {j}.0", "") for i, j in EDGES]
    assert read([("From", "To", ""), *rows, ("", "", "")], ";") == set(EDGES)


def test_long_ids_stay_apart(read):
    assert read([(2**64 + i, 2**64 + j) for i, j in EDGES]) == set(EDGES)


@pytest.mark.parametrize("rows", [[], [["u", "v"]]])
def test_a_file_without_edges_is_refused(read, rows):
    with pytest.raises(SystemExit, match="no edges"):
        read(rows)
