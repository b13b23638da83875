"""The compiled order-3 kernel, against the tiled path that the twins vouch for."""

import ctypes
import errno
import os
import shutil
from contextlib import contextmanager
from itertools import product
from math import inf, nan
from pathlib import Path
from types import FunctionType
from unittest.mock import patch

import numba
import pytest
import torch
from helpers import call, packing_of, random_batch, random_dense, randomise, run_python, shares_of
from torch.testing import assert_close

import pyg_univgnn
from pyg_univgnn import GraphTensor
from pyg_univgnn import _kernels as backends
from pyg_univgnn._algebra.plan import plan_hidden
from pyg_univgnn._kernels.numba import hidden_loop, shares, threads
from pyg_univgnn._kernels.numba.caching import cached
from pyg_univgnn._kernels.numba.threads import threaded
from pyg_univgnn._ops import hidden
from pyg_univgnn.nn import UniversalConv, UniversalLayer

acts = pytest.mark.parametrize("act", [torch.sigmoid, torch.relu], ids=["sigmoid", "relu"])
ranks = pytest.mark.parametrize(("in_order", "out_order"), [(1, 1), (1, 2), (2, 0), (2, 1), (2, 2)])


@pytest.fixture
def callers(monkeypatch):
    """One entry for each share that the compiled loop runs."""
    return shares_of(monkeypatch, hidden_loop, "run")


@contextmanager
def num_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def assert_executors_agree(act, in_order, out_order, sizes, channels, spoil=lambda *_: None):
    orders = in_order, 3, out_order
    plan, layout = plan_hidden(*orders), packing_of(sizes)
    # Eighths add exactly, so that both paths see the same side of ReLU's corner.
    pieces, *grads = (
        torch.randint(-16, 17, (layout.num_rows(rank), len(route.forms(rank)) * channels)) / 8
        for route, rank in [
            (plan.broadcast, plan.in_rank),
            *((plan.pool, rank) for rank in range(out_order + 1)),
        ]
    )
    spoil(pieces, grads[-1])
    for aggr, terms in (("mean", 4), ("sum", max(sizes, default=0) ** 3)):
        results = []
        for compiled in (True, False):
            with patch.object(backends, "FASTER", backends.FASTER if compiled else []):
                forms = hidden.pool_hidden(orders, layout, act, pieces.requires_grad_(), aggr)
            results.append([*forms, *torch.autograd.grad(forms, pieces, grads)])
        assert_close(*results, rtol=1e-5, atol=1e-6 * terms, equal_nan=True)


@acts
@ranks
@pytest.mark.parametrize("channels", [1, 16, 35])
@pytest.mark.parametrize("sizes", [[], [0], [1], [0, 1, 2, 3, 3, 12, 13, 27]], ids=str)
def test_equals_the_tiled_path(sizes, channels, in_order, out_order, act):
    assert_executors_agree(act, in_order, out_order, sizes, channels)


@ranks
@pytest.mark.parametrize("count", [2, 3, 7])
@pytest.mark.parametrize("sizes", [[1], [19], [0, 2, 5, 5, 14]], ids=str)
def test_threads_share_graphs(sizes, count, in_order, out_order, monkeypatch):
    monkeypatch.setattr(shares, "ENTRIES_PER_THREAD", 1)
    with num_threads(count):
        assert_executors_agree(torch.sigmoid, in_order, out_order, sizes, 18)


@acts
@ranks
@pytest.mark.parametrize("scale", [4, 8, 16, 128, 2.0**100])
def test_saturated_inputs(scale, in_order, out_order, act):
    assert_executors_agree(act, in_order, out_order, [2, 6], 5, lambda z, _: z.mul_(scale))


@pytest.mark.parametrize("row", [0, 15 * 27 + 3, -1])
@pytest.mark.parametrize("size", [30, 70, 100])
def test_large_terms_that_cancel(size, row):
    """Exponentials that are multiplied would overflow; the rows are in different blocks."""

    def spoil(pieces, _):
        pieces[row] += size * torch.randn(pieces.size(1)).sign()

    assert_executors_agree(torch.sigmoid, 2, 2, [27], 16, spoil)


@acts
@ranks
@pytest.mark.parametrize("where", [0, 1], ids=["input", "gradient"])
@pytest.mark.parametrize("values", [[nan], [inf], [-inf], [inf, -inf]], ids=str)
def test_non_finite_entries_reach_the_same_outputs(values, where, in_order, out_order, act):
    def spoil(*tensors):
        for value in values:
            tensors[where][torch.rand(tensors[where].shape) < 0.01] = value

    assert_executors_agree(act, in_order, out_order, [1, 3, 6], 20, spoil)


def test_sigmoid_is_accurate_over_its_whole_range():
    z = torch.linspace(-110, 110, 20_001)
    plan, layout = plan_hidden(1, 3, 1), packing_of([1])
    pieces = torch.zeros(len(plan.broadcast.forms(1)), len(z))
    pieces[0] = z
    (out,) = hidden.pool_hidden((1, 3, 1), layout, torch.sigmoid, pieces.view(1, -1), "sum")[1:]
    assert_close(out[0, : len(z)].double(), z.double().sigmoid(), rtol=1e-6, atol=1e-37)


@pytest.mark.parametrize("act", ["sigmoid", "relu", torch.sigmoid, torch.nn.ReLU(inplace=True)])
def test_is_on_by_default_both_ways(act, callers, monkeypatch):
    conv = randomise(UniversalConv(3, 2, order=3, edge_dim=2, act=act), torch.float32)
    data, results = random_batch([5, 0, 2]), []
    for _ in range(2):
        out = call(conv, data)
        results.append([out, *torch.autograd.grad(out.sum(), list(conv.parameters()))])
        assert len(callers) == 2
        monkeypatch.setattr(backends, "FASTER", [])
    assert_close(*results, rtol=1e-4, atol=1e-4)


class Shifted(torch.nn.ReLU):
    def forward(self, x):
        return super().forward(x - 1)


def hooked():
    act = torch.nn.ReLU()
    act.register_forward_hook(lambda _, inputs, out: 2 * out)
    return act


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        *((each, torch.float32) for each in ({"act": Shifted()}, {"act": hooked()}, {"order": 4})),
        ({}, torch.float64),
    ],
)
def test_leaves_other_work_to_the_tiled_path(options, dtype, callers):
    layer = UniversalLayer(1, 2, 1, **{"order": 3} | options).to(dtype)
    layer(GraphTensor.from_list(random_dense([3], 2, 1, dtype))).values.sum().backward()
    assert not callers


@pytest.mark.parametrize("aggr", ["mean", "sum"])
@pytest.mark.parametrize("count", [1, 3])
@ranks
def test_whole_layers_equal_the_tiled_path(in_order, out_order, count, aggr, monkeypatch):
    monkeypatch.setattr(shares, "ENTRIES_PER_THREAD", 1)
    layer = UniversalLayer(2, 17, 3, in_order=in_order, order=3, out_order=out_order, aggr=aggr)
    x, results = GraphTensor.from_list(random_dense([4, 0, 1, 7], in_order, 2)), []
    randomise(layer)
    for dtype in (torch.float32, torch.float64):
        with num_threads(count):
            out = layer.to(dtype)(x.to(dtype)).values
            leaves = [x.values, *layer.parameters()]
            results.append([out, *torch.autograd.grad(out, leaves, out.detach())])
    for single, double in zip(*results, strict=True):
        assert_close(single.double(), double, rtol=0, atol=1e-4 * double.abs().max().item())


@pytest.mark.parametrize("aggr", ["mean", "sum"])
@ranks
def test_second_derivatives_in_single_precision(in_order, out_order, aggr):
    layer = UniversalLayer(1, 2, 1, in_order=in_order, order=3, out_order=out_order, aggr=aggr)
    x, results = GraphTensor.from_list(random_dense([4, 2], in_order, 1)), []
    for dtype in (torch.float32, torch.float64):
        out = layer.to(dtype)(x.to(dtype)).values.sum()
        (first,) = torch.autograd.grad(out, x.values, create_graph=True)
        results.append(torch.autograd.grad(first.square().sum(), x.values)[0])
    assert_close(*results, rtol=0, atol=1e-4 * results[1].abs().max().item())


@pytest.fixture(params=["torch's threads", "Python's threads"])
def either_pool(request, monkeypatch):
    if request.param == "Python's threads":
        monkeypatch.setattr(threads, "_parallel_for", lambda: 0)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_follows_torchs_number_of_threads(count, either_pool, callers):
    layer, x = UniversalLayer(1, 32, 1, order=3), GraphTensor.from_list([torch.randn(70, 70, 1)])
    expected = layer(x).values
    callers.clear()
    with num_threads(count):
        assert_close(layer(x).values, expected)
    assert sorted(callers) == list(range(count))


thread_id = ctypes.CFUNCTYPE(ctypes.c_ulong)(("PyThread_get_thread_ident", ctypes.pythonapi))


def wait_for_the_others(share, ids):
    for _ in range(10**9):
        ids[share] = thread_id()
        if ids.all():
            return
    raise TimeoutError


@pytest.mark.parametrize("count", [2, 3])
def test_shares_run_side_by_side(count, either_pool):
    ids = torch.zeros(count, dtype=torch.long).numpy()
    with num_threads(count):
        threads.run_shares(threaded(numba.njit(wait_for_the_others)), count, ids)
    assert len(set(ids)) == count


@pytest.mark.parametrize(("sizes", "expected"), [([40], 8), ([2, 40], 8), ([40] * 3, 24)])
def test_few_threads_hold_scratch_memory_for_any_one_graph(sizes, expected):
    assert len(shares.divide(packing_of(sizes).layout, 64)[1]) - 1 == expected


def write_share(share, out, failing):
    if share == failing:
        raise MemoryError
    out[share] += 1 + share


def test_compiled_shares_each_run_once_and_report_a_failure(either_pool):
    loop = threaded(numba.njit(write_share))
    for count, available in product([0, 1, 2, 5], [1, 3]):
        with num_threads(available):
            threads.run_shares(loop, count, (out := torch.zeros(5)).numpy(), -1)
            assert out.tolist() == [1 + share if share < count else 0 for share in range(5)]
            with pytest.raises(MemoryError):
                threads.run_shares(loop, count + 1, torch.zeros(6).numpy(), count)


STEP = """
import sys, torch
from pyg_univgnn import GraphTensor
from pyg_univgnn.nn import UniversalLayer
def step(order=3):
    torch.manual_seed(0)
    out = UniversalLayer(1, 32, 1, order=order)(GraphTensor.from_list([torch.randn(70, 70, 1)]))
    out.values.backward()
    return out.values.item()
"""


@pytest.mark.slow
def test_is_imported_on_first_use_and_compiled_once_for_each_version(tmp_path):
    package = shutil.copytree(Path(pyg_univgnn.__file__).parent, tmp_path / "pyg_univgnn")
    script = """
step(order=2)
assert "pyg_univgnn._kernels.numba.hidden_loop" not in sys.modules
step()
from pyg_univgnn._kernels.numba.hidden_loop import run
print(run.stats.cache_misses.total(), run.stats.cache_hits.total())
"""
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r})" + STEP + script

    def misses_and_hits():
        return run_python(script, NUMBA_CACHE_DIR=str(tmp_path / "cache")).split()

    assert [misses_and_hits(), misses_and_hits()] == [["1", "0"], ["0", "1"]]
    shared = package / "_kernels/numba/activations.py"
    shared.write_text(shared.read_text() + "_ROUNDER += 0\n")
    assert misses_and_hits() == ["1", "0"]


def twice(value):
    return 2 * value


@pytest.fixture
def new_loop(tmp_path, monkeypatch):
    """Makes a cached loop, as a new process would."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return lambda: cached(numba.njit(FunctionType(twice.__code__, globals())))


DAMAGE = {
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "overwritten": lambda data: data[:200] + bytes(len(data[200:600])) + data[600:],
}


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_is_written_anew(suffix, damage, new_loop, tmp_path):
    assert new_loop()(4) == 8
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    for hits in 0, 1:
        loop = new_loop()
        assert (loop(4), loop.stats.cache_hits.total()) == (8, hits)


def fail_to_write(monkeypatch, suffixes, code=errno.ENOSPC):
    def replace(source, target, works=os.replace):
        if target.endswith(suffixes):
            raise OSError(code, os.strerror(code))
        works(source, target)

    monkeypatch.setattr(os, "replace", replace)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_runs_where_the_cache_cannot_be_written(suffix, code, new_loop, monkeypatch, tmp_path):
    fail_to_write(monkeypatch, suffix, code)
    assert new_loop()(4) == 8
    for file in tmp_path.rglob("*.nbi"):
        file.write_text("damaged")
    fail_to_write(monkeypatch, ("nbi", "nbc"), code)
    assert new_loop()(4) == 8


def test_runs_where_no_folder_takes_a_cache(new_loop):
    with patch("tempfile.TemporaryFile", side_effect=PermissionError):
        assert new_loop()(4) == 8


def test_a_failed_write_does_not_revive_an_older_file(new_loop, monkeypatch, tmp_path):
    assert new_loop()(4) == 8
    next(tmp_path.rglob("*.nbi")).unlink()
    fail_to_write(monkeypatch, "nbc")  # The new index then names the loop for integers.
    assert [new_loop()(0.25), new_loop()(0.25)] == [0.5, 0.5]


MODELS = """
from pyg_univgnn.nn import PPGN, KroneckerGNN
edges = torch.tensor([[0, 1], [1, 2]])
print(step())
for model in PPGN(0, 16, 1), KroneckerGNN(0, 16, 1), KroneckerGNN(0, 16, 1, hops=2):
    print(model(None, edges).square().sum().item(), model.estimate_cost(3, edges).memory)
"""


@pytest.mark.slow
def test_every_kernel_survives_a_damaged_cache(tmp_path):
    def run():
        return run_python(STEP + MODELS, NUMBA_CACHE_DIR=str(tmp_path))

    expected, files = run(), list(tmp_path.rglob("*.nbc"))
    for file in files:
        file.write_text("damaged")
    assert run() == expected
    written = [file.stat().st_mtime_ns for file in files]
    assert all(file.read_bytes() != b"damaged" for file in files)
    assert run() == expected
    assert written == [file.stat().st_mtime_ns for file in files]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "error"), [("numba", "ImportError('NumPy is too new')"), ("llvmlite", "OSError()")]
)
def test_runs_and_is_priced_without_a_numba_that_fails_to_import(package, error, tmp_path):
    (tmp_path / f"{package}.py").write_text(f"raise {error}")
    script = f"""
import warnings
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    exec({MODELS!r})
(warning,) = caught
assert {error!r} in str(warning.message) and "slower" in str(warning.message)
"""
    broken = f"import sys; sys.path.insert(0, {str(tmp_path)!r})"
    assert run_python(broken + STEP + script) == run_python(STEP + MODELS, NUMBA_DISABLE_JIT="1")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.slow
def test_runs_in_and_beside_forked_dataloader_workers():
    script = """
from torch.utils.data import DataLoader
first = step()
options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
for value in DataLoader(range(4), collate_fn=lambda _: step(), **options):
    print(abs(value - first), abs(step() - first))
"""
    errors = [float(word) for word in run_python(STEP + script).split()]
    assert len(errors) == 8
    assert max(errors) < 1e-5


@pytest.mark.slow
def test_gives_way_where_numba_is_switched_off():
    outputs = [float(run_python(STEP + "print(step())", NUMBA_DISABLE_JIT=off)) for off in "01"]
    assert outputs[0] == pytest.approx(outputs[1], abs=1e-5)
