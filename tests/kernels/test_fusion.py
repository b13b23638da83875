"""Fused steps in single precision equal the same steps, one by one, in double precision."""

import random
from copy import deepcopy
from functools import partial, reduce, wraps

import pytest
import torch
from helpers import call, random_batch, random_dense, run_python, shares_of
from torch.nn import Linear, ModuleList
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from pyg_univgnn import GraphTensor, fused, graph_norm, row_norm, set_backend
from pyg_univgnn._kernels.numba import rowwise, rowwise_loop
from pyg_univgnn.nn import KroneckerBlock, KroneckerGNN, UniversalLayer

SIZES = [9, 0, 1, 12, 9, 2]
ACTIVATIONS = torch.relu, torch.sigmoid, torch.tanh, torch.nn.functional.silu


@pytest.fixture
def passes(monkeypatch):
    return shares_of(monkeypatch, rowwise_loop, "run")


def pairs(channels, sizes=SIZES):
    x = GraphTensor.from_list(random_dense(sizes, 2, channels)).to(torch.float32)
    return x.with_values(x.values.detach().requires_grad_())


def assert_near(actual, expected):
    for found, right in zip(actual, expected, strict=True):
        assert_close(found.double(), right, rtol=0, atol=1e-4 * (1 + right.abs().max().item()))


def chain(rows, *functions):
    """The functions of a matrix in turn, under ``fused``."""
    return fused(
        lambda x: reduce(GraphTensor.apply, functions, x), GraphTensor.from_set(rows)
    ).values


def random_steps(seed, linears, like, x, y):
    """Values are read several times, and some results are read by later steps."""
    x, y = like.with_values(x), like.with_values(y)
    choose, values = random.Random(seed).choice, [x, y, x * y]
    for up, down in zip(linears[::2], linears[1::2], strict=True):
        of_graphs = partial(graph_norm, eps=0.1, summed=choose([0, 1, 2]))
        norm = choose([of_graphs, partial(row_norm, eps=0.1)])
        z = down(choose(ACTIVATIONS)(norm(values[-1]).apply(up)))
        values.append(choose([z + choose(values), z * choose(values), z + z]))
        values.append(values[-1].apply(choose(ACTIVATIONS)))
    return [values[-1], choose(values[:-1])]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("seed", range(30))
def test_random_programs(seed, threads, passes, monkeypatch):
    monkeypatch.setattr(rowwise, "ENTRIES_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    choose = random.Random(seed).choice
    width, linears = choose([16, 32, 48, 5, 20]), ModuleList()
    for hidden in (choose([16, 32, 80, 17]) for _ in range(1 + seed % 3)):
        linears.extend([Linear(width, hidden, choose([True, False])), Linear(hidden, width)])
    like = pairs(width)
    # The second is contiguous, a slice, one column repeated, or a transpose.
    second = pairs(2 * width).values.detach()[:, 1 : width + 1]
    others = second.contiguous(), second, second[:, :1].expand(-1, width), second.T.contiguous().T
    leaves = [like.values, choose(others), *linears.parameters()]
    trained = [place for place in range(len(leaves)) if place == seed % 2 or choose([0, 1, 1])]
    for place, leaf in enumerate(leaves):
        leaf.requires_grad_(place in trained)
    wide_linears = deepcopy(linears).double()
    wide = [leaves[0].double(), leaves[1].double(), *wide_linears.parameters()]
    directions, found = [torch.randn_like(leaves[0]) for _ in range(2)], []
    for outs, own in (
        (fused(partial(random_steps, seed, linears, like), *leaves[:2]), leaves),
        (random_steps(seed, wide_linears, like, *wide[:2]), wide),
    ):
        outs = [out.values for out in outs]
        loss = sum((out * d).sum() for out, d in zip(outs, directions, strict=True))
        found.append([*outs, *torch.autograd.grad(loss, [own[place] for place in trained])])
    assert_near(*found)
    assert len(passes) >= 2 + 2 * (threads > 1)


@pytest.mark.parametrize("act", ACTIVATIONS)
def test_activations_keep_their_relative_precision(act, passes):
    sizes = torch.logspace(-30, 1.9, 16 * 64)
    special = torch.tensor([0, 1e4, -1e4, torch.nan]).repeat(4)
    x = torch.cat([sizes, -sizes, special]).view(-1, 16)
    # The linear map is there because only a pass that has one runs in the compiled loop.
    out, _ = fused(lambda t: (act(t), Linear(16, 16)(t)), GraphTensor.from_set(x))
    assert_close(out.values.double(), act(x.double()), rtol=2e-6, atol=1e-37, equal_nan=True)
    assert passes


def values_and_gradients(module, *given, **options):
    out = module(*given, **options)
    out = out.values if isinstance(out, GraphTensor) else out
    return [out, *torch.autograd.grad(out.square().sum(), list(module.parameters()))]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"order": 4, "act": "tanh"},
        {"hops": 2},
        {"hops": 2, "order": 4, "act": "sigmoid"},
        {"hops": 3, "norm": "layer", "gated": True, "act": "silu"},
        {"ckpt_grad": True, "gated": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("graph_entries", [rowwise.MAX_GRAPH_ENTRIES, 1])
def test_models(options, graph_entries, passes, monkeypatch):
    monkeypatch.setattr(rowwise, "MAX_GRAPH_ENTRIES", graph_entries)
    model, data = KroneckerGNN(3, 64, 2, 2, edge_dim=2, **options), random_batch([7, 0, 1, 5])
    found = []
    for dtype in torch.float32, torch.float64:
        given = data.x.to(dtype), data.edge_index, None, data.edge_attr.to(dtype), data.batch
        found.append(values_and_gradients(model.to(dtype), *given))
    assert_near(*found)
    assert len(passes) >= 8


def test_dropout_draws_as_it_does_unfused(passes):
    block, x, found = KroneckerBlock(16, dropout=0.5), pairs(16), []
    for _ in range(2):
        torch.manual_seed(0)
        found.append(values_and_gradients(block, x))
        block.lin_out.register_forward_hook(lambda *_: None)
    assert_near(found[0], [each.double() for each in found[1]])
    assert passes


@pytest.mark.parametrize("options", [{}, {"norm": "layer", "gated": True, "act": "silu"}], ids=str)
@pytest.mark.parametrize("graph_entries", [rowwise.MAX_GRAPH_ENTRIES, 1])
def test_second_and_vectorised_derivatives(options, graph_entries, monkeypatch):
    monkeypatch.setattr(rowwise, "MAX_GRAPH_ENTRIES", graph_entries)
    block, x, found = KroneckerBlock(16, **options), pairs(16, [3, 2]), []
    directions = torch.randn(2, *x.values.shape)
    for dtype in torch.float32, torch.float64:
        values = x.values.to(dtype)
        out = block.to(dtype)(x.with_values(values)).values
        several = torch.autograd.grad(
            out, values, directions.to(dtype), retain_graph=True, is_grads_batched=True
        )
        (grad,) = torch.autograd.grad(out.square().sum(), values, create_graph=True)
        found.append([*several, *torch.autograd.grad(grad.square().sum(), block.parameters())])
    assert_near(*found)


class Doubling(Linear):
    def forward(self, rows):
        return 2 * super().forward(rows)


CHANGES = {
    "hook": lambda lin: lin.register_forward_hook(lambda _, __, out: 2 * out),
    "pre-hook": lambda lin: lin.register_forward_pre_hook(lambda _, given: 2 * given[0]),
    "backward hook": lambda lin: lin.register_full_backward_hook(lambda _, g, __: (2 * g[0],)),
    "global hook": lambda lin: torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, out: 2 * out if module is lin else out
    ),
    "subclass": lambda lin: setattr(lin, "__class__", Doubling),
    "patched": lambda lin: setattr(lin, "forward", lambda rows: 2 * Linear.forward(lin, rows)),
    "pruned": lambda lin: prune.l1_unstructured(lin, "weight", 0.5),
    "parametrised": lambda lin: parametrizations.weight_norm(lin),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_linear_is_called(change, passes):
    linear, x = Linear(16, 16), pairs(16)
    handle = CHANGES[change](linear)
    try:
        outs = chain(x.values, linear), linear(x.values)
    finally:
        getattr(handle, "remove", lambda: None)()
    assert_close(*[(out, torch.autograd.grad(out.sum(), x.values)) for out in outs])
    assert not passes


def test_a_linear_of_another_shape_or_dtype_raises_torchs_error():
    for linear, fault in (Linear(32, 16), "shapes"), (Linear(16, 16).double(), "dtype"):
        with pytest.raises(RuntimeError, match=fault):
            chain(pairs(16).values, linear)


def test_a_nan_stays_in_its_graph(passes):
    graphs = [torch.randn(n, n, 16) for n in (3, 3, 4)]
    graphs[1][0, 1, 5] = torch.nan
    outs = KroneckerBlock(16)(GraphTensor.from_list(graphs)).to_list()
    assert [out.isnan().any().item() for out in outs] == [False, True, False]
    assert passes


@pytest.mark.parametrize("sizes", [[0], [0, 0]])
@pytest.mark.parametrize("norm", ["graph", "pair"])
def test_no_entries_give_zero_gradients(sizes, norm):
    found = values_and_gradients(KroneckerBlock(16, norm=norm), pairs(16, sizes))
    assert found[0].shape == (0, 16)
    assert not any(each.any() for each in found[1:])


def penalty(out, x):
    return torch.autograd.grad(out.abs().sum(), x, create_graph=True)[0].square().sum() + out.sum()


LOSSES = {
    "lazy zeros": lambda out, _: out.sgn().sum(),
    "penalty": penalty,
    "lazy sign": lambda out, _: (torch.complex(out.detach(), out).conj() * (1 + 2j)).real.sum(),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("step", ["fused", "product"])
def test_gradients_whose_memory_is_not_their_value(step, loss):
    linear, like, found = Linear(16, 16), pairs(16), []
    for dtype in torch.float32, torch.float64:
        x = like.to(dtype)
        out = chain(x.values, linear.to(dtype), torch.tanh) if step == "fused" else (x @ x).values
        found.append(torch.autograd.grad(LOSSES[loss](out, x.values), x.values))
    assert_near(*found)


def test_a_weight_that_was_cast_since_is_not_read_as_it_was():
    linear, x = Linear(16, 16), pairs(16).values
    out = chain(x, linear)
    linear.bfloat16()
    with pytest.raises(RuntimeError, match="dtype"):
        out.sum().backward()


def test_a_linear_may_be_wrapped():
    model = KroneckerGNN(16, 16, 1, hops=2)
    given = torch.randn(3, 16), torch.tensor([[0, 1], [1, 2]])
    expected, (update,) = model(*given), model.wide_path.updates
    update.lin_out = torch.nn.Sequential(update.lin_out)
    assert_close(model(*given), expected)


def test_a_returned_state_may_be_overwritten():
    model, index = KroneckerGNN(0, 16, 2), torch.tensor([[0, 1], [1, 2]])
    expected = torch.autograd.grad(model(None, index).sum(), model.parameters())
    out, states = model(None, index, return_states=True)
    states[0].pairs.values.zero_()
    assert_close(torch.autograd.grad(out.sum(), model.parameters()), expected)


def doubled(function):
    return wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


def subclass_with_own(name):
    def patch(model, monkeypatch):
        kind = type("Own", (torch.nn.Linear,), {name: doubled(getattr(torch.nn.Linear, name))})
        for part in model.modules():
            if type(part) is torch.nn.Linear:
                part.__class__ = kind

    return patch


def patched(owner, name):
    return lambda _, monkeypatch: monkeypatch.setattr(owner, name, doubled(getattr(owner, name)))


@pytest.mark.parametrize(
    ("act", "patch"),
    [
        ("relu", subclass_with_own("__call__")),
        ("relu", subclass_with_own("_call_impl")),
        ("relu", patched(torch.nn.Linear, "forward")),
        ("relu", patched(torch.nn.Linear, "__call__")),
        ("relu", patched(torch.nn.functional, "linear")),
        ("relu", patched(torch.nn.ReLU, "forward")),
        ("relu", patched(torch, "relu")),
        (
            "relu",
            lambda model, patch: patched(model.blocks[0].lin_pair, "_call_impl")(model, patch),
        ),
        ("silu", patched(torch.nn.SiLU, "forward")),
        ("silu", patched(torch.nn.functional, "silu")),
        ("tanh", patched(torch.nn.Tanh, "__call__")),
    ],
)
def test_a_call_that_is_not_torchs_own_is_never_fused(act, patch, monkeypatch):
    model, data = KroneckerGNN(3, 16, 2, edge_dim=2, hops=2, act=act), random_batch([9, 7])
    patch(model, monkeypatch)
    with set_backend("torch"):
        expected = call(model, data)
    assert_close(call(model, data), expected, rtol=1e-3, atol=1e-3)


def test_a_mode_of_torchs_functions_sees_every_linear():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            return 2 * out if function is torch.nn.functional.linear else out

    model, data = KroneckerGNN(3, 16, 2, edge_dim=2, hops=2), random_batch([9, 7])
    with Doubling():
        with set_backend("torch"):
            expected = call(model, data)
        assert_close(out := call(model, data), expected, rtol=1e-3, atol=1e-3)
        model.ckpt_grad = True
        outputs = out, call(model, data)
    assert_close(*(torch.autograd.grad(each.sum(), list(model.parameters())) for each in outputs))


@pytest.mark.slow
def test_a_patch_from_before_the_import_is_seen():
    script = """
import functools, torch
forward = torch.nn.Linear.forward
torch.nn.Linear.forward = functools.wraps(forward)(lambda self, x: 2 * forward(self, x))
from pyg_univgnn._kernels.pointwise import runs_like
print(runs_like(torch.nn.Linear(1, 1), torch.nn.Linear), runs_like(torch.nn.ReLU(), torch.nn.ReLU))
"""
    assert run_python(script).split() == ["False", "True"]


def test_a_streamed_activation_follows_a_patch(monkeypatch):
    layer, x = UniversalLayer(2, 16, 1, order=3), GraphTensor.from_list([torch.randn(5, 5, 2)])
    before = layer(x).values
    patched(torch.nn.Sigmoid, "forward")(layer, monkeypatch)
    assert_close(layer(x).values, 2 * before)
