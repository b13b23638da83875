"""The example of link prediction, and its baselines."""

import re
import sys

import networkx as nx
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.utils import from_networkx

from benchmarks.experiments import link_prediction
from benchmarks.experiments.links.graphs import read_edge_list
from benchmarks.experiments.links.heuristics import shared_neighbours
from benchmarks.experiments.links.seal import subgraphs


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
