"""Triton's kernels compile for an A100 and an H100, as they are launched. This needs no device."""

import re
import subprocess
from functools import cache
from importlib import import_module
from itertools import product
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from helpers import packing_of

from pyg_univgnn import GraphTensor, einsum, set_backend
from pyg_univgnn import _kernels as backends
from pyg_univgnn._algebra.plan import plan_hidden
from pyg_univgnn._kernels.triton import grid
from pyg_univgnn._ops.hidden import pool_hidden

triton = pytest.importorskip("triton", backends.triton.OLDEST)
if triton.knobs.runtime.interpret:
    pytest.skip("Triton's interpreter compiles nothing", allow_module_level=True)

pytestmark = pytest.mark.slow
KERNELS = {"product": 1, "local_product": 1, "hidden": 12}
"""How many specialisations each has."""
CAPABILITIES = 80, 90
ONE_CHANNEL_EACH = "sizePerThread = [1, 1, 1], threadsPerWarp = [1, 1, 32]"


def use_every_kernel(n, channels):
    x = torch.ones(n % 2 + n * n * channels)[n % 2 :].view(n * n, channels).requires_grad_()
    dense = GraphTensor.from_list([x.view(n, n, channels)])
    near = GraphTensor.from_pyg(torch.ones(n, 1), torch.ones(n, n).nonzero().T, hops=1)
    near = near.with_values(x)
    outputs = [einsum("ik,kj->ij", each, each).values for each in (dense, near)]
    outputs.append(einsum("ij,ik,kj->i", near, near, near).values)
    cases = product(range(3), range(3), (torch.relu, torch.sigmoid), ("sum", "mean"))
    for in_order, out_order, act, aggr in cases:
        plan = plan_hidden(in_order, 3, out_order)
        pieces = x[: n**plan.in_rank].repeat(1, len(plan.broadcast.forms(plan.in_rank)))
        outputs += pool_hidden((in_order, 3, out_order), packing_of([n]), act, pieces, aggr)
    sum(each.sum() for each in outputs).backward()


@cache
def specialisations(name, capability):
    """The sources and options that Triton's own launcher makes of its arguments."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    wanted = import_module(f"pyg_univgnn._kernels.triton.{name}_kernel").run
    backend, found = make_backend(target := GPUTarget("cuda", capability, 32)), {}
    bind = create_function_from_signature(wanted.signature, wanted.params, backend)

    def note(kernel, *args, grid, warmup, **kwargs):
        if kernel is wanted:
            options, *parts = kernel._pack_args(backend, kwargs, *bind(*args, **kwargs))
            found[repr(parts)] = ASTSource(kernel, *parts), target, vars(options)

    with (
        patch.object(JITFunction, "run", note),
        patch.object(backends.triton, "runs_on", lambda *_: True),
        set_backend("triton"),
    ):
        # Triton would specialise on ones, on multiples of 16 and on aligned memory.
        for n, channels in (1, 1), (3, 5), (16, 64):
            use_every_kernel(n, channels)
    return list(found.values())


def test_every_kernel_is_listed():
    modules = Path(grid.__file__).parent.glob("*_kernel.py")
    assert {each.stem.removesuffix("_kernel") for each in modules} == {*KERNELS, "common"}


@pytest.mark.parametrize("name", KERNELS)
def test_no_size_or_stride_compiles_another_kernel(name):
    assert len(specialisations(name, CAPABILITIES[0])) == KERNELS[name]


def innermost_loops(assembly):
    """From each label to a jump back to it, with no such jump between them."""
    start = 0
    for jump in re.finditer(r"BRA.*`\((\.L\w+)\)", assembly):
        if (label := assembly.index(f"\n{jump[1]}:")) < jump.start():
            if label >= start:
                yield assembly[label : jump.start()]
            start = jump.end()


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize(("name", "number"), [(k, t) for k in KERNELS for t in range(KERNELS[k])])
def test_compiles(name, number, capability, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compiled = triton.compile(*specialisations(name, capability)[number])
    assert f".target sm_{capability}" in compiled.asm["ptx"]
    assert not re.search(r"\b(atom|red)\.", compiled.asm["ptx"])
    # Only the local product's threads exchange anything: the rows that they have found.
    assert compiled.metadata.shared == 0 or name == "local_product"

    # Each thread has one channel, so a warp reads or writes a row in one transaction.
    placed = compiled.asm["ttgir"]
    layouts = set(re.findall(r"tt\.(?:load|store) .* : tensor<.*<f32>, (#\w+)>", placed))
    assert layouts
    for layout in layouts:
        assert f"{layout} = #ttg.blocked<{{{ONE_CHANNEL_EACH}" in placed
    # A load of several entries would trust the claim of contiguity in `lane_offsets`.
    assert not re.search(r"\b(ld|st)\.global\S*\.v\d|cp\.async", compiled.asm["ptx"])

    # Sums have 32 bits. Offsets have 64, and so has every product of two sizes.
    code = compiled.asm["ttir"]
    assert set(re.findall(r"arith\.(?:add|mul)f .* : .*?(b?f\d+)", code)) == {"f32"}
    assert not re.search(r"tt\.addptr \S+, %(?!c\d|cst)\S+ : .*i32", code)
    assert not re.search(r"arith\.muli %(?!c\d|cst)\S+, %(?!c\d|cst)\S+ : \S*i32", code)

    (binary := tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    assembly = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", binary], text=True)
    loops = "".join(innermost_loops(assembly))
    assert "LDG" in loops
    # No register is spilled, but by the hidden kernel between one tile's loop and the next.
    assert not re.search(r"\b(LDL|STL)\b", loops if name == "hidden" else assembly)
