"""The paper's experiment, at a tiny scale."""

import csv
from dataclasses import replace

import pytest
import torch
from helpers import run_interpreter
from torch.testing import assert_close

from benchmarks.experiments.paper_experiment.graphs import SIZES, TARGETS, load
from benchmarks.experiments.paper_experiment.networks import network, side_by_side
from benchmarks.experiments.paper_experiment.training import (
    Run,
    advance,
    learning_rate,
    train_epoch,
)
from pyg_univgnn import GraphTensor
from pyg_univgnn.datasets import KerivenPeyreDataset

COMMAND = "-m", "benchmarks.experiments.figure3"
RUN = Run("invariant", 2, "paper", "steps", (2, 3), graphs=45, epochs=3, seed=0)

tasks = pytest.mark.parametrize("task", list(TARGETS))
pytestmark = pytest.mark.slow


def trained(run, folder):
    while run.state(folder)["epoch"] < run.epochs:
        advance(run, folder, "cpu")
    return run.state(folder)


@tasks
@pytest.mark.parametrize(("order", "normalisation"), [(1, "paper"), (3, "paper"), (2, "default")])
def test_networks_side_by_side_train_as_they_do_alone(task, order, normalisation):
    joint = side_by_side(task, order, normalisation, RUN.widths, 0, "cpu")
    alone = [network(task, order, normalisation, width, 0) for width in RUN.widths]
    stacks = load(task, "train", SIZES, 90, 0, "cpu")
    graphs, _ = next(stacks[1].batches(torch.arange(4), 4))
    untrained = joint(graphs).values
    for layer in (joint, *alone):
        train_epoch(layer, torch.optim.Adam(layer.parameters(), 1e-3), stacks, [0])
    expected = torch.cat([layer(graphs).values for layer in alone], dim=1)
    assert_close(joint(graphs).values, expected, rtol=1e-4, atol=1e-4)
    assert (expected - untrained).abs().min() > 1e-2


@tasks
def test_errors_are_those_of_the_data_set_graph_by_graph(task, tmp_path):
    run = replace(RUN, task=task)
    state = trained(run, tmp_path)
    layer = side_by_side(task, run.order, run.normalisation, run.widths, run.seed, "cpu")
    layer.load_state_dict(state["layer"])
    mean = KerivenPeyreDataset(run.graphs, target=TARGETS[task]).y.mean()
    sets = {
        "train": (run.graphs, SIZES, "train"),
        "test": (run.graphs, SIZES, "test"),
        "test_7_nodes": (run.graphs // 2, 7, "test"),
        "test_15_nodes": (run.graphs // 2, 15, "test"),
    }
    for name, (count, sizes, split) in sets.items():
        errors = []
        for data in KerivenPeyreDataset(count, sizes=sizes, target=TARGETS[task], split=split):
            out = layer(GraphTensor.from_pyg(None, data.edge_index, edge_weight=data.edge_weight))
            guesses = torch.cat([out.values, mean.expand_as(data.y)], dim=1)
            errors.append((guesses - data.y).square().sum(0))
        assert state["errors"][name] == pytest.approx(torch.stack(errors).mean(0).tolist(), 1e-4)


def test_training_from_file_to_file_equals_training_without_a_break(tmp_path):
    layer = side_by_side(RUN.task, RUN.order, RUN.normalisation, RUN.widths, RUN.seed, "cpu")
    optimizer = torch.optim.Adam(layer.parameters(), 1e-3)
    stacks = load(RUN.task, "train", SIZES, RUN.graphs, RUN.seed, "cpu")
    for epoch in range(RUN.epochs):
        train_epoch(layer, optimizer, stacks, [RUN.seed, epoch])
    assert_close(trained(RUN, tmp_path)["layer"], layer.state_dict())


@pytest.mark.parametrize("order", [1, 2, 3])
def test_the_steps_are_those_of_step_lr(order):
    optimizer = torch.optim.Adam([torch.zeros(1)], 1e-3)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 24, 0.1 * order)
    for epoch in range(150):
        rate = learning_rate(replace(RUN, order=order), epoch)
        assert rate == pytest.approx(schedule.get_last_lr()[0])
        assert learning_rate(replace(RUN, order=order, schedule="constant"), epoch) == 1e-3
        optimizer.step()
        schedule.step()


def test_the_command_resumes_and_reports_every_network(tmp_path):
    pytest.importorskip("matplotlib")
    (whole := tmp_path / "whole").mkdir()
    advance(RUN, tmp_path, "cpu")
    # A mark that survives only if the command goes on from this checkpoint.
    torch.save(RUN.state(tmp_path) | {"seconds": 6000.0}, RUN.path(tmp_path))
    options = "--quick --orders 1 2 --widths 2 3 --graphs 45 --epochs 3 --jobs 1"
    assert "after 100 minutes" in run_interpreter(*COMMAND, *options.split(), "--out", tmp_path)

    with (tmp_path / "figure3.csv").open() as file:
        rows = {(row["task"], row["order"], row["width"]): row for row in csv.DictReader(file)}
    networks = [("0", "0"), *((order, width) for order in "12" for width in "23")]
    assert list(rows) == [(task, *each) for task in TARGETS for each in networks]
    reported = [float(rows["invariant", k, width]["test"]) for k, width in ("22", "23", "00")]
    assert reported == pytest.approx(trained(RUN, whole)["errors"]["test"], 1e-4)
    assert (tmp_path / "figure3.png").read_bytes().startswith(b"\x89PNG")


def test_the_table_averages_the_seeds(tmp_path):
    pytest.importorskip("matplotlib")
    from benchmarks.experiments.paper_experiment import report

    runs = [replace(RUN, epochs=1, seed=seed) for seed in (0, 1)]
    first, second = (trained(run, tmp_path)["errors"]["test"][1] for run in runs)
    last_line = report.table(report.collect(runs, tmp_path)).splitlines()[-1]
    assert abs(first - second) > 0.1
    assert float(last_line.split()[-3]) == pytest.approx((first + second) / 2, abs=0.006)
