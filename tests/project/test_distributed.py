"""Two gloo processes on loopback, started by torchrun."""

import re
import sys

import distributed_worker
import pytest
import torch
from distributed_worker import SIZES, distributed_training, gradients
from helpers import run_interpreter
from subjects import KINDS, run
from torch.nn.functional import mse_loss
from torch.testing import assert_close
from torch_geometric.data import Batch

needs_linux = pytest.mark.skipif(
    sys.platform != "linux" or not torch.distributed.is_available(),
    reason="needs torch.distributed, and Linux's name for the loopback interface",
)
pytestmark = [needs_linux, pytest.mark.slow]


def torchrun(script, *arguments):
    options = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    return run_interpreter(
        "-m", "torch.distributed.run", *options, script, *arguments, GLOO_SOCKET_IFNAME="lo"
    )


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(distributed_worker.__file__, folder)
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(2)]


def test_ranks_come_from_torch_distributed(records):
    first, second = (record["batches"] for record in records)
    assert len(first) == len(second)
    assert sorted(graph for batch in first + second for graph in batch) == list(range(len(SIZES)))
    assert [SIZES.index(0)] in first + second


@pytest.mark.parametrize("kind", [*KINDS, "example"])
def test_gradients_equal_those_of_one_process(kind, records):
    graphs, modules = distributed_worker.setting()
    module, steps = modules[kind], zip(*(record["batches"] for record in records), strict=True)
    for step, (first, second) in enumerate(steps):
        module.zero_grad()
        data = Batch.from_data_list([graphs[graph] for graph in first + second])
        if kind == "example":
            mse_loss(module(data), data.y).backward()
        else:
            (run(module, data).square().sum() / 2).backward()
        for record in records:
            assert_close(record[kind][step], gradients(module))


def test_the_example_learns():
    report = torchrun(distributed_training.__file__, "--graphs", 96, "--epochs", 6)
    assert report.startswith("2 ranks")
    assert float(re.findall(r"variance ([\d.]+)", report)[-1]) < 0.1
