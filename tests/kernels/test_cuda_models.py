"""Every model gives the CPU's outputs and gradients on CUDA. This has not run on a GPU."""

from copy import deepcopy
from functools import partial

import pytest
import subjects
import torch
import traced
from device_cases import (
    BUILDERS,
    DEVICE,
    IS_REHEARSAL,
    batch_of,
    forward,
    kinds,
    needs_cuda,
    needs_cuda_or_rehearsal,
    repair_interpreter,
    step,
    to_device,
    use_small_parts,
)
from helpers import randomise
from torch.testing import assert_close

from pyg_univgnn import set_backend
from pyg_univgnn._kernels import numba, triton

pytestmark = [
    needs_cuda_or_rehearsal,
    pytest.mark.filterwarnings("ignore:.*pairs in edge_label_index are in edge_index"),
]
raw_and_prepared = pytest.mark.parametrize("prepare", [False, True], ids=["raw", "prepared"])

FEATURES = "x", "edge_attr", "edge_weight"


def forward_by_name(module, data):
    given = {name: data[name] for name in ("x", "edge_index", "edge_attr", "batch")}
    return traced.values(module(**given))


MODELS = {
    **{kind: (build, forward) for kind, build in BUILDERS.items()},
    **{
        f"tanh-{kind}": (partial(subjects.construct, kind, edge_dim=2), subjects.run)
        for kind in subjects.KINDS
    },
    **{f"traced-{kind}": (build, forward_by_name) for kind, build in traced.MODULES.items()},
}
"""How to build and to call each model that the tests of devices, of twins or of tracers have."""

KERNELS = {
    "conv-3": "hidden",
    "node-mean": "hidden",
    "PPGN-graph": "product",
    "KroneckerGNN-graph": "product",
    "KroneckerConv": "local_product",
    "WithPairs": "local_product",
    "local-graph": "local_product",
}
"""A Triton kernel that the model must reach, or its comparison would say nothing of Triton."""


@pytest.fixture
def launched(backend, monkeypatch):
    """The names of the Triton kernels that have run."""
    names = set()

    def launch(name, *args, **fixed):
        names.add(name)
        triton.grid.launch(name, *args, **fixed)

    if backend == "triton":
        pytest.importorskip("triton", triton.OLDEST)
        repair_interpreter(monkeypatch)
        monkeypatch.setattr(numba, "paths", None)  # In a rehearsal, it would count the paths.
    for module in triton.product, triton.local_product, triton.hidden:
        monkeypatch.setattr(module, "launch", launch)
    return names


def output_and_gradients(module, call, data):
    """Return them by name, for the weights and the features, along a fixed direction."""
    leaves = dict(module.named_parameters())
    for name in FEATURES:
        data[name] = leaves[name] = data[name].to(next(module.parameters())).requires_grad_()
    out = call(module, data)
    direction = torch.arange(out.numel()).cos().view(out.shape).to(out)
    grads = torch.autograd.grad(out, list(leaves.values()), direction, materialize_grads=True)
    names = "output", *(f"gradient of {name}" for name in leaves)
    return dict(zip(names, (out, *grads), strict=True))


@raw_and_prepared
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("backend", ["auto", "torch", "triton"])
def test_float32_equals_the_cpus_float64(backend, kind, prepare, launched):
    build, call = MODELS[kind]
    is_interpreted = IS_REHEARSAL and backend == "triton"
    module = randomise(build(), torch.float32)
    data = batch_of([4, 0, 1] if is_interpreted else [12, 0, 1, 7, 9, 9], prepare)
    expected = output_and_gradients(deepcopy(module).double(), call, data.clone())
    with set_backend(backend):
        actual = output_and_gradients(module.to(DEVICE), call, to_device(data))

    # A gradient that cancels to zero keeps the rounding errors of the larger ones.
    largest = {name: each.abs().max().item() for name, each in expected.items()}
    noise = 1e-6 * max(largest.values())
    for name, found in actual.items():
        assert (found.device.type, found.dtype) == (DEVICE.type, torch.float32), name
        assert_close(
            found.cpu().double(),
            expected[name],
            rtol=0,
            atol=1e-3 * largest[name] + (0 if name == "output" else noise),
            msg=lambda details, name=name: f"the {name} differs: {details}",
        )
    if backend != "triton":
        assert not launched
    elif kind in KERNELS:
        assert KERNELS[kind] in launched


@kinds
@raw_and_prepared
@pytest.mark.parametrize("parts", ["large", "small"])
def test_float64_equals_the_cpus(kind, prepare, parts, monkeypatch):
    module, data = randomise(BUILDERS[kind]()), batch_of([6, 0, 1, 3, 5, 3], prepare)
    expected = step(module, data)
    if parts == "small":
        use_small_parts(monkeypatch)
    with set_backend("torch" if IS_REHEARSAL else "auto"):
        actual = step(module.to(DEVICE), to_device(data))
    assert {each.device.type for each in actual} == {DEVICE.type}
    assert_close(actual, expected, check_device=False)


@kinds
@raw_and_prepared
def test_initial_weights_equal_the_cpus_in_float32(kind, prepare):
    module, data = BUILDERS[kind](), batch_of([12, 7, 9, 9], prepare)
    expected = step(module, data)
    with set_backend("torch" if IS_REHEARSAL else "auto"):
        actual = step(module.to(DEVICE), data.to(DEVICE))
    for found, right in zip(actual, expected, strict=True):
        assert_close(found.cpu(), right, rtol=1e-3, atol=1e-3 * (1 + right.abs().max().item()))


@needs_cuda
@kinds
@raw_and_prepared
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_cuda_synchronises_only_to_read_a_raw_batch(kind, prepare):
    module, data = BUILDERS[kind]().cuda(), batch_of([5, 0, 3, 3], prepare).cuda()
    step(module, batch_of([4, 2]).cuda() if prepare else data)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(module, data)
    finally:
        torch.cuda.set_sync_debug_mode("default")
