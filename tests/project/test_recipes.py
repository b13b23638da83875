"""The benchmark of other people's recipes pairs its runs, resumes, and reports what it measured."""

import gzip
import sys

import numpy as np
import pytest
import torch
from torch.nn.functional import one_hot
from torch_geometric import seed_everything
from torch_geometric.data import Data
from torch_geometric.utils import erdos_renyi_graph

from pyg_univgnn.nn import WithPairs

pytest.importorskip("networkx")
pytest.importorskip("scipy")

from benchmarks.recipes import __main__ as command
from benchmarks.recipes import graphs, links, loop, nodes
from benchmarks.recipes.rows import Row


def one_graph(splits=None):
    part = torch.arange(60) // 20 if splits is None else torch.arange(600).view(60, 10) // 200
    masks = {f"{name}_mask": part == k for k, name in enumerate(("train", "val", "test"))}
    return Data(torch.rand(60, 8), erdos_renyi_graph(60, 0.1), y=torch.arange(60) % 2, **masks)


def molecules(regress=False):
    def draw(label):
        edges = erdos_renyi_graph(8, 0.4)
        atoms, bonds = torch.randint(28, (8,)), torch.randint(3, (edges.size(1),))
        y = torch.randn(1, 1) if regress else torch.tensor([label % 2])
        return Data(one_hot(atoms, 28).float(), edges, one_hot(bonds, 3).float(), y)

    return list(map(draw, range(20)))


@pytest.fixture
def plays(tmp_path):
    (path := tmp_path / "lastfm" / "train.txt.gz").parent.mkdir()
    ids = np.unique(np.random.default_rng(0).integers(0, (20, 30), (200, 2)), axis=0)
    path.write_bytes(gzip.compress("".join(f"{7 * u} {3 * a} 1\n" for u, a in ids).encode()))
    return path


@pytest.mark.parametrize(
    ("recipe", "load"),
    [
        *((recipe, one_graph) for recipe in (nodes.gcn, nodes.gat, nodes.sage, links.autoencoder)),
        (nodes.residual_sage, lambda: one_graph(splits=10)),
        (graphs.gin, molecules),
        (graphs.gine, lambda: [molecules(regress=True)] * 3),
        (links.bipartite, None),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_the_wrap_is_the_only_difference(recipe, load, plays):
    """With its branches frozen at zero, a wrapped model trains to the bare one's very scores."""
    wrapped = []

    def frozen(conv, **options):
        wrapped.append(WithPairs(conv, **options))
        wrapped[-1].pairs.register_forward_hook(lambda _, __, out: torch.zeros_like(out))
        return wrapped[-1]

    data, scores = load() if load else links.listeners(plays), []
    for wrap in loop.bare, frozen:
        seed_everything(0)
        scores.append(recipe(wrap, data, epochs=3))
    assert len(wrapped) >= 2 and np.isfinite(scores).all()
    assert scores[0] == scores[1]


def test_the_table_has_the_paired_difference():
    runs = np.array([[[0, 80, 1], [0, 81, 2]], [[0, 70, 2], [0, 73, 4]]], float)
    line = command.summary("name", Row(None, None, "AUC"), runs, part=1)
    assert line == "| name | AUC | 75.0 | 77.0 | +2.0 ± 1.0 | 2.0x |"


def test_the_command_resumes_and_names_a_missing_file(tmp_path, monkeypatch, capsys):
    rows = "--rows", "triangles-y", "hetero-lastfm", "--seeds", "0", "--epochs", "10"
    monkeypatch.setattr(sys, "argv", ["", *rows, "--root", str(tmp_path), "--out", str(tmp_path)])
    monkeypatch.setattr(torch, "set_flush_denormal", lambda _: None)
    command.main()
    *_, triangles, missing = (report := capsys.readouterr().out).splitlines()
    before, after = map(float, triangles.split("|")[3:5])
    assert before > 0.99 and after < 0.05
    assert "train.txt.gz is missing" in missing
    monkeypatch.setattr(graphs, "triangles", None)
    command.main()
    assert capsys.readouterr().out == report
