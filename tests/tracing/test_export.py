"""An exported program runs in another process, on other sizes. ``torch.jit.trace`` is refused."""

from contextlib import nullcontext

import pytest
import torch
from helpers import run_python
from torch.export import Dim, export
from torch.fx.experimental.proxy_tensor import make_fx
from traced import MODULES, arguments, assert_same, every_module, needs_compiler, quiet, values

from pyg_univgnn import GraphTensor, einsum
from pyg_univgnn.nn import EquivariantLinear, UniversalConv

pytestmark = quiet


def exported(module, **options):
    nodes, edges = Dim("nodes"), Dim("edges")
    shapes = {"x": {0: nodes}, "edge_attr": {0: edges}, "edge_index": {1: edges}}
    given, shapes = arguments([4, 6]), shapes | {"batch": {0: nodes}}
    return export(module, (), given, dynamic_shapes=shapes, **options)


@needs_compiler
@pytest.mark.slow
def test_saved_programs_run_in_a_new_process(tmp_path):
    batches, expected = [arguments(sizes) for sizes in ([7, 0, 3, 9, 1], [5], [1])], []
    for name, build in MODULES.items():
        torch.export.save(exported(module := build()), tmp_path / f"{name}.pt2")
        expected += [values(module(**given)) for given in batches]
    torch.save(batches, tmp_path / "in.pt")
    run_python(f"""
import os, torch, pyg_univgnn
os.chdir({str(tmp_path)!r})
programs = [torch.export.load(f"{{name}}.pt2").module() for name in {list(MODULES)}]
torch.save([run(**given) for run in programs for given in torch.load("in.pt")], "out.pt")
""")
    assert_same(list(map(values, torch.load(tmp_path / "out.pt", weights_only=False))), expected)


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", ["gelu", "kronecker"])
def test_a_program_has_gradients_and_no_silent_tangents(name, strict):
    module, given = MODULES[name](), arguments([5, 2, 6])
    program, x = exported(module, strict=strict).module(), given["x"].requires_grad_()
    expected = torch.autograd.grad(module(**given).sum(), x)

    def total(x):
        return program(**given | {"x": x}).sum()

    assert_same(torch.autograd.grad(total(x), x), expected)
    assert_same([torch.func.grad(total)(x)], expected)
    with pytest.raises(NotImplementedError, match="no forward-mode"):
        torch.func.jvp(total, (x,), (x,))


@needs_compiler
@pytest.mark.parametrize("stated", [{}, {"batch": None}])
def test_a_program_without_batch_refuses_collated_graphs_unless_it_was_none(stated):
    conv, x, salt = UniversalConv(3, 2), torch.randn(4, 3), torch.tensor([[0, 2], [1, 3]])
    program = export(conv, (x, torch.tensor([[0, 1], [1, 2]])), stated).module()
    with nullcontext() if stated else pytest.raises(ValueError, match=r"^batch is left out"):
        assert_same([program(x, salt, **stated)], [conv(x, salt, batch=None)])


@needs_compiler
def test_an_activation_that_cannot_be_stored_is_named():
    with pytest.raises(ValueError, match="an exported program cannot store"):
        exported(UniversalConv(3, 2, edge_dim=2, act=lambda z: z.sin()))


@needs_compiler
@pytest.mark.parametrize(
    ("name", "mode", "sizes"),
    [("kronecker", "real", [4, 6]), ("own-local", "real", [4, 6]), ("gelu", "symbolic", [7, 2, 5])],
)
def test_make_fx_records_the_kernels_of_a_gradient(name, mode, sizes):
    module, example, given = MODULES[name](), arguments([4, 6]), arguments(sizes)
    if mode == "real":
        given = example | {"x": given["x"]}

    def forces(given):
        x = given["x"].detach().requires_grad_()
        return torch.autograd.grad(module(**given | {"x": x}).square().sum(), x)

    program = make_fx(forces, tracing_mode=mode, _allow_non_fake_inputs=True)(example)
    assert_same(program(given), forces(given))


@every_module
@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
def test_jit_trace_is_refused_after_an_eager_call(name):
    module, given = MODULES[name](), arguments([4, 6])
    module(**given)
    with pytest.raises(RuntimeError, match=r"torch.jit.trace would fix.*torch.export"):
        torch.jit.trace(
            lambda *each: module(**dict(zip(given, each, strict=True))), [*given.values()]
        )


@pytest.mark.filterwarnings("ignore:`torch.jit.trace", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("function", [EquivariantLinear(2, 2), lambda x: einsum("ij->i", x)])
def test_jit_trace_is_refused_on_graph_tensors(function):
    x = GraphTensor.from_list([torch.randn(3, 3, 2)])
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace would fix"):
        torch.jit.trace(lambda rows: function(x.with_values(rows)).values, x.values)
