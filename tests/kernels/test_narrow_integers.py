"""Nothing overflows where NumPy's default integer has 32 bits, as on Windows before NumPy 2."""

import sys

import numpy as np
import pytest
import torch
from helpers import packing_of, random_batch
from subjects import build, every_kind, run
from torch.testing import assert_close

from pyg_univgnn import GraphTensor, edit_distance, set_backend
from pyg_univgnn._batch.support import Support
from pyg_univgnn._kernels.numba import local_terms, shares


class Narrow(np.ndarray):
    """An array whose positions have 32 bits, and which no scalar widens that fits in as many."""

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        def plain(value):
            if isinstance(value, int | np.signedinteger):
                return int(value) if abs(value) < 2**31 else np.int64(value)
            return np.asarray(value) if isinstance(value, Narrow) else value

        if "out" in options:
            options["out"] = tuple(map(plain, options["out"]))
        return marked(getattr(ufunc, method)(*map(plain, inputs), **options))

    def searchsorted(self, *args, **options):
        return narrowed(np.asarray(self).searchsorted(*args, **options))

    def argsort(self, *args, **options):
        return narrowed(np.asarray(self).argsort(*args, **options))

    def cumsum(self, *args, **options):
        sums = marked(np.asarray(self).cumsum(*args, **options))
        return sums if self.itemsize == 8 or "dtype" in options else narrowed(sums)


def marked(result):
    return result.view(Narrow) if isinstance(result, np.ndarray) else result


def narrowed(result):
    return marked(result.astype(np.int32) if result.dtype == np.int64 else result)


class NarrowNumPy:
    POSITIONS = "argsort", "bincount", "searchsorted"
    OTHERS = "append", "arange", "array", "asarray", "cumsum", "full", "repeat", "unique"

    def __getattr__(self, name):
        def function(*args, **options):
            result = getattr(np, name)(*args, **options)
            given = *args[: 1 if name == "repeat" else None], *options.values()
            is_wide = any(each is np.int64 or getattr(each, "itemsize", 0) == 8 for each in given)
            return marked(result) if is_wide and name in self.OTHERS else narrowed(result)

        return function if name in self.POSITIONS + self.OTHERS else getattr(np, name)


@pytest.fixture
def narrow(monkeypatch):
    """Call it to emulate such a NumPy. Compiled loops have Numba's own rules, with 64 bits."""

    def emulate():
        for name, module in list(sys.modules.items()):
            is_compiled = {"njit", "threaded"} & getattr(module, "__dict__", {}).keys()
            if name.startswith("pyg_univgnn.") and not is_compiled and hasattr(module, "np"):
                monkeypatch.setattr(module, "np", NarrowNumPy())

    return emulate


@pytest.mark.parametrize("threads", [1, 2, 16])
def test_the_threads_of_a_local_product_cover_every_node(threads, narrow):
    narrow()
    nodes = torch.full((4, 1600), 1000)  # The work fits in 32 bits, but twice the work does not.
    pairs = torch.arange(1600).repeat_interleave(1000).expand(2, -1)
    cuts = local_terms._cuts(Support(pairs, nodes), threads)
    assert cuts.tolist() == list(range(0, 1601, 1600 // threads))
    assert cuts.dtype == np.int64


def test_threads_get_equal_shares_of_many_rows(narrow):
    narrow()
    graphs, cuts = shares.whole_graphs(packing_of([500] * 16).layout, 3, 4)
    assert cuts.tolist() == [0, 4, 8, 12, 16]
    assert graphs.dtype == cuts.dtype == np.int64


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_local_pairs_of_more_nodes_than_the_root_of_2_to_the_31(backend, narrow):
    narrow()
    ring = torch.stack([torch.arange(50_000), torch.arange(50_000).roll(1 + (backend == "auto"))])
    with set_backend(backend):
        x = GraphTensor.from_pyg(None, ring, hops=2)
        assert (len(x.values), (x @ x).values.sum()) == (250_000, 50_000)


@every_kind
def test_every_module_gives_the_same(kind, narrow):
    module, data = build(kind, edge_dim=2).float(), random_batch([7, 0, 4, 0, 5])
    data = data.apply(torch.Tensor.float, "x", "edge_attr", "edge_weight")
    expected = run(module, data)
    run(module, random_batch([2]).apply(torch.Tensor.float, "x", "edge_attr", "edge_weight"))
    narrow()
    assert_close(run(module, data.clone()), expected)


def test_the_edit_distance_is_the_same(narrow):
    graphs = torch.rand(5, 5), torch.rand(6, 6)
    expected = edit_distance(*graphs, node_cost=1)
    narrow()
    assert edit_distance(*graphs, node_cost=1) == expected
