"""The benchmark of the defaults runs each model, resumes, and keeps its splits apart."""

import sys
from argparse import Namespace

import pytest
import torch
from torch_geometric.utils import from_smiles

pytest.importorskip("networkx")
pytest.importorskip("rdkit")
pytest.importorskip("scipy")
pytest.importorskip("pandas")

import pandas as pd

from benchmarks.defaults import __main__ as command
from benchmarks.defaults import chemprop, loop, tasks

ALKANES = [from_smiles("C" * n).update({"y": torch.tensor([[n, -n]]) / 10}) for n in range(1, 31)]
TASK = tasks.Task(None, tasks.MAE, categories=tasks.SMILES, epochs=40, standardises=True)


def test_a_random_split_has_each_graph_once():
    splits = tasks.at_random(range(50), 0.2, seed=3)
    assert list(map(len, splits)) == [30, 10, 10]
    assert sorted(graph for split in splits for graph in split) == list(range(50))


@pytest.mark.parametrize("model", ["KroneckerGNN", "GINE"])
def test_the_test_data_chooses_nothing(model):
    def fit(splits):
        torch.manual_seed(0)
        return loop.fit(model, TASK, splits, Namespace(width=8, layers=1, hops=2, lr=0.02))

    training, validation, test = tasks.at_random(ALKANES, 0.2, seed=0)
    run = fit([training, validation, test])
    assert run.epochs == 40 and run.test < 0.4
    assert fit([training, validation, validation])[:2] == (run.validation,) * 2


def test_chemprop_gets_the_epochs_that_fit_the_time_and_is_scored_like_the_rest(monkeypatch):
    splits = tasks.at_random(ALKANES, 0.2, seed=0)

    def train(program, table, epochs, seed):
        """It takes 7 seconds to start and 2 for an epoch, and is off by 1 on the test data."""
        rows = pd.read_csv(table)
        assert list(rows.smiles[rows.split == "train"]) == [data.smiles for data in splits[0]]
        truths = torch.tensor(rows[rows.split == "test"][["y0", "y1"]].to_numpy())
        return truths + (torch.arange(12) >= 6)[:, None], 7 + 2 * epochs

    monkeypatch.setattr(chemprop, "train", train)
    assert chemprop.fit(None, TASK, splits, 0, 60) == pytest.approx((0, 1, 60, 30), abs=1e-6)


@pytest.mark.slow
def test_the_command_resumes(tmp_path, monkeypatch, capsys):
    options = "--rows triangles-y --seeds 0 --share 0.3 --out"
    monkeypatch.setattr(sys, "argv", ["", *options.split(), str(tmp_path)])
    monkeypatch.setattr(torch, "set_flush_denormal", lambda _: None)
    command.main()
    report = capsys.readouterr().out
    assert float(report.splitlines()[2].split("|")[4]) < 0.05
    monkeypatch.setattr(loop, "fit", None)
    command.main()
    assert capsys.readouterr().out == report
