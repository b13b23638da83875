"""``set_backend``, and the choice of a kernel. Nothing here needs Triton."""

import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from pyg_univgnn import GraphTensor, einsum, set_backend
from pyg_univgnn import _kernels as backends
from pyg_univgnn._kernels import numba, reference, triton


@pytest.fixture
def as_if_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__="3.10.0+git1a2b"))


def chosen(device="cpu", itemsize=4):
    site = SimpleNamespace(device=torch.device(device), itemsize=itemsize)  # In place of a tensor.
    return backends.choose("triangles", site)


def test_is_a_function_and_a_context_manager():
    assert chosen() is numba.triangles
    with pytest.raises(KeyError), set_backend("torch"):
        assert chosen() is reference.triangles
        with set_backend("auto"):
            assert chosen() is numba.triangles
        assert chosen() is reference.triangles
        raise KeyError
    assert chosen() is numba.triangles
    with set_backend("auto"):
        set_backend("torch")
        assert chosen() is reference.triangles


@pytest.mark.parametrize("interpret", "01")
@pytest.mark.parametrize("itemsize", [2, 4, 8])
def test_triton_runs_only_if_chosen(itemsize, interpret, as_if_installed, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    on_cpu, on_cuda = (reference, reference) if itemsize == 8 else (numba, triton)
    assert chosen("cpu", itemsize) is on_cpu.triangles
    assert chosen("cuda", itemsize) is reference.triangles
    with set_backend("triton"):
        assert chosen("cpu", itemsize) is (on_cuda if interpret == "1" else on_cpu).triangles
        assert chosen("cuda", itemsize) is on_cuda.triangles
        assert chosen("mps", itemsize) is reference.triangles


def test_a_back_end_may_lack_a_kernel(as_if_installed, monkeypatch):
    kernel = SimpleNamespace(accepts=lambda width: width > 1)
    monkeypatch.setattr(numba, "only_here", kernel, raising=False)
    for name, expected in ("auto", kernel), ("torch", None), ("triton", kernel):
        with set_backend(name):
            assert backends.faster("only_here", torch.ones(1), 2) is expected
            assert backends.faster("only_here", torch.ones(1), 1) is None
            assert backends.faster("only_here", torch.ones(1).double(), 2) is None


def test_holds_for_a_backward_pass_in_another_thread(monkeypatch):
    x = GraphTensor.from_list([torch.randn(3, 3, 2, requires_grad=True)])
    monkeypatch.delattr(numba.product, "run")
    with set_backend("torch"), ThreadPoolExecutor(1) as thread:
        out = einsum("ik,kj->ij", x, x).values.sum()
        (grad,) = thread.submit(torch.autograd.grad, out, x.values).result()
    dense = x.to_list()[0]
    torch.testing.assert_close(grad.view(3, 3, 2), dense.sum(1) + dense.sum(0).unsqueeze(1))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (None, r"; pip install 'pyg_univgnn\[triton\]'"),
        (SimpleNamespace(), "; pip install"),
        (SimpleNamespace(__version__="3.5.1"), ", and found 3.5.1; upgrade torch"),
    ],
)
def test_a_refused_choice_changes_nothing(module, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", module)
    with pytest.raises(ImportError, match=f"needs Triton 3.6 or later{message}"):
        set_backend("triton")
    with pytest.raises(ValueError, match=r"'cuda'.*'auto'.*'torch'.*'triton'"):
        set_backend("cuda")
    assert chosen() is numba.triangles
