"""Whatever a function contains, it gives the same under ``fused`` as without."""

import copy
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from helpers import random_dense, shares_of
from torch.autograd import forward_ad
from torch.nn import GELU, Dropout, Identity, LayerNorm, Linear, ModuleList, ReLU, Sequential, SiLU
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointError, checkpoint
from traced import needs_compiler, quiet

from pyg_univgnn import GraphTensor, cat, einsum, fused, graph_norm, row_norm, update_diagonal
from pyg_univgnn._kernels.numba import rowwise_loop
from pyg_univgnn._ops import deferral
from pyg_univgnn.nn import KroneckerBlock


@pytest.fixture
def passes(monkeypatch):
    return shares_of(monkeypatch, rowwise_loop, "run")


def pairs(sizes=(4, 0, 1, 6)):
    x = GraphTensor.from_list(random_dense(sizes, 2, 16)).to(torch.float32)
    return x.with_values(x.values.detach().requires_grad_())


def linears():
    return ModuleList(Linear(16, 16) for _ in range(4))


def block(x, lins):
    z = graph_norm(x, 0.1)
    a, b = lins[0](z).relu(), lins[1](z).relu()
    return x + lins[3](F.silu(lins[2](z) + graph_norm(a @ b, 0.1, summed=1)))


def stock_modules(x, lins):
    norm = LayerNorm(16)
    norm.weight, norm.bias = lins[2].bias, lins[3].bias
    steps = norm, lins[0], ReLU(inplace=True), Dropout(0.0), Identity(), lins[1], SiLU()
    return x.apply(Sequential(*steps))


def broadcasts(x, lins):
    return x[..., 3] * lins[0](x) * 0.5 + lins[1].bias * torch.tanh(x) + 2


def unknown_steps(x, lins):
    x = x.apply(
        Sequential(lins[0], GELU(), lins[1], torch.nn.Unflatten(1, (4, 4)), torch.nn.Flatten())
    )
    return lins[3](cat([x[..., :8], lins[2](x).exp()[..., 8:]]) / 3 - x)


def random_numbers(x, lins):
    return F.dropout(lins[0](x)) + lins[1](x).apply(Dropout()) * torch.rand(16)


def without_gradients(x, lins):
    before = lins[0](x)
    with torch.no_grad():
        constant = lins[1](before).tanh()
    return lins[2](before * constant)


def in_inference_mode(x, lins):
    before = lins[0](x)
    with torch.inference_mode():
        constant = lins[1](before)
    return before * constant.clone()


def autocast(x, lins):
    before = lins[0](graph_norm(x))
    with torch.autocast("cpu"):
        low = lins[1](x)
        assert (low.dtype, before.dtype) == (torch.bfloat16, torch.float32)
    return before + low.to(torch.float32)


def changed_in_place(x, lins):
    y = x.clone()
    before = y + lins[0](x)
    y.values.mul_(2)
    y = update_diagonal(y, lins[1], torch.tanh, inplace=True)
    alias = lins[2](y)
    F.relu(alias.apply(Identity()), inplace=True)
    return before + alias


def unused_results(x, lins):
    lins[0](x)
    unused, used = lins[1](x), lins[2](x)
    return [used @ used, unused][0]


def nested(x, lins):
    return lins[0](fused(block, lins[1](x), lins)) + x


def checkpoints(x, lins):
    y = checkpoint(block, lins[0](x), lins, use_reentrant=False)
    return checkpoint(fused(block), lins[1](y), lins, use_reentrant=False)


def closure_in_a_checkpoint(x, lins):
    def inner(rows):
        y = lins[0](x.with_values(rows)).tanh()
        return checkpoint(lambda r: lins[1](y).values.sin() * r, rows, use_reentrant=False)

    return x.with_values(checkpoint(fused(inner), inner(x.values), use_reentrant=False))


def threads(x, lins):
    y = lins[0](x).relu()
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(fused(lambda lin: lin(y).tanh()), lins[1:3])
    return first * second + y


def other_rows(x, lins):
    nodes, other = einsum("ij->i", x), pairs([6, 4, 1])  # As many pairs, on other graphs.
    y, nodes, other = lins[0](graph_norm(x)), lins[1](nodes), lins[2](graph_norm(other))
    first, second = lins[3](graph_norm(y)), lins[3](graph_norm(pairs([7, 2])))
    return first + einsum("i->ij", nodes) + other.values.mean() + second.values[0]


def caught_error(x, lins):
    y = lins[0](x)
    with pytest.raises(RuntimeError, match="shapes"):
        Linear(8, 16)(y)
    return lins[1](y)


def copies(x, lins):
    with torch.no_grad():
        stored = fused(
            lambda t: (pickle.loads(pickle.dumps(lins[0](t))), copy.deepcopy(lins[1](t))), x
        )
    return copy.copy(lins[2](x)) + stored[0] * stored[1]


def inner_gradient(x, lins):
    y = lins[0](x)
    wanted = y.values
    energy = lins[1](y).tanh().values.sum()
    return y.with_values(torch.autograd.grad(energy, wanted, create_graph=True)[0]) + lins[2](x)


def transformed(x, lins):
    y = lins[0](x)
    return y.with_values(torch.func.grad(lambda t: lins[1](t).tanh().values.sum())(y).values)


def hooked(x, lins):
    with lins[1].register_forward_hook(lambda _, __, out: 2 * out):
        return lins[1](lins[0](x)).apply(lins[1])


def one_weight_twice(x, lins):
    return lins[0](row_norm(lins[0](x)) * x)


FUNCTIONS = [
    *(block, stock_modules, broadcasts, unknown_steps, random_numbers, without_gradients),
    *(in_inference_mode, autocast, changed_in_place, unused_results, nested, checkpoints, threads),
    closure_in_a_checkpoint,
    *(other_rows, caught_error, copies, inner_gradient, transformed, hooked, one_weight_twice),
]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_values_and_gradients(function, passes, request):
    tells_checkpoints_apart = hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks")
    if function is closure_in_a_checkpoint and not tells_checkpoints_apart:
        reason = "this torch does not say which of two nested checkpoints is running"
        request.applymarker(pytest.mark.xfail(raises=CheckpointError, strict=True, reason=reason))
    x, lins, found = pairs(), linears(), []
    for run in function, fused(function):
        torch.manual_seed(0)
        passes.clear()
        out = run(x, lins).values
        leaves = [x.values, *lins.parameters()]
        found.append([out, *torch.autograd.grad(out.sin().sum(), leaves, allow_unused=True)])
    assert_close(*found, rtol=2e-4, atol=2e-4)
    assert passes


@pytest.mark.parametrize(("function", "count"), [(block, 2), (stock_modules, 1), (broadcasts, 1)])
def test_the_number_of_passes(function, count, passes):
    out = fused(function, pairs(), linears())
    assert len(passes) == count
    out.values.sum().backward()
    assert len(passes) == 2 * count


def test_the_gradients_of_a_residual_input_meet_in_one_pass():
    x = pairs()
    out = fused(block, x, linears())  # In the oldest torch, the graph lives only as long as this.
    nodes, arrivals = [out.values.grad_fn], 0
    for node in nodes:
        sources = [source for source, _ in node.next_functions if source is not None]
        arrivals += sum(getattr(source, "variable", None) is x.values for source in sources)
        nodes += set(sources) - set(nodes)
    assert arrivals == 1


def test_second_derivatives():
    x, lins, found = pairs(), linears(), []
    for run in block, fused(block):
        (grad,) = torch.autograd.grad(run(x, lins).values.sin().sum(), x.values, create_graph=True)
        found.append(torch.autograd.grad(grad.square().sum(), list(lins.parameters())))
    assert_close(*found, rtol=1e-3, atol=1e-3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_forward_mode():
    x, lins = pairs(), linears()
    with forward_ad.dual_level():
        dual = x.with_values(forward_ad.make_dual(x.values, torch.randn_like(x.values)))
        outs = stock_modules(dual, lins), fused(stock_modules, dual, lins)
        assert_close(*[forward_ad.unpack_dual(out.values).tangent for out in outs])


def test_a_result_of_constants_needs_no_gradient(passes):
    x, trained, frozen = pairs().detach(), Linear(16, 16), Linear(16, 16).requires_grad_(False)
    outs = fused(lambda t: (trained(t), frozen(t)), x)
    assert [out.values.requires_grad for out in outs] == [True, False]
    assert len(passes) == 1


def test_it_decorates_methods_runs_once_and_passes_anything_through():
    class Counter:
        calls = 0

        @fused
        def run(self, x, *, label):
            """Counts."""
            self.calls += 1
            return {label: [Linear(16, 16)(x), x.values, None]}

    counter, x = Counter(), pairs()
    out, values, nothing = counter.run(x, label="key")["key"]
    assert (counter.calls, counter.run.__doc__, type(out)) == (1, "Counts.", GraphTensor)
    assert values is x.values and nothing is None
    with pytest.raises(TypeError, match="expected a callable"):
        fused(x, block)


@pytest.mark.parametrize("fails", [False, True])
def test_a_result_that_escapes(fails, passes):
    x, lin, kept = pairs(), Linear(16, 16), []

    def keep(t):
        kept.append(lin(t).relu())
        if fails:
            raise KeyError

    if fails:
        with pytest.raises(KeyError):
            fused(keep, x)
    else:
        fused(keep, x)
    expected = lin(x)  # Nothing is put off any more.
    assert len(passes) == (0 if fails else 1)
    with torch.no_grad():
        assert kept[0].values.requires_grad
    assert_close(kept[0].values, expected.values.relu())


def test_a_vector_of_inference_mode_may_be_overwritten_at_once():
    def step(x):
        out = x + (shift := torch.ones(16))
        shift.zero_()
        return out

    with torch.inference_mode():
        assert_close(fused(step, x := pairs()).values, x.values + 1)


@pytest.mark.parametrize(
    "change",
    [
        lambda lin: lin.weight.detach().zero_(),
        Linear.bfloat16,
        lambda lin: lin.requires_grad_(False),
    ],
)
def test_a_weight_that_changes_before_its_step_has_run_is_an_error(change):
    lin = Linear(16, 16)
    with pytest.raises(RuntimeError, match="changed in place inside fused"):
        fused(lambda t: (lin(t), change(lin)), pairs())


def test_an_input_may_be_overwritten_in_inference_mode(passes):
    lin = Linear(16, 16)
    with torch.inference_mode():
        x = pairs().clone()
        expected = lin(x).values
        assert_close(fused(lambda t: (lin(t), t.values.zero_()), x)[0].values, expected)
    assert passes


@torch.no_grad()
def test_inference_frees_what_is_no_longer_named():
    def function(x, lins):
        factor = lins[0](x)
        stored = weakref.ref(factor.values)
        out = lins[1](factor)
        del factor
        assert out.values is not None
        return stored()

    assert fused(function, pairs(), linears()) is None


def test_a_checkpoint_is_seen_by_the_test_that_an_older_torch_allows(monkeypatch, request):
    monkeypatch.setattr(deferral, "_saved_tensor_hooks", deferral._has_saved_tensor_hooks)
    test_values_and_gradients(checkpoints, shares_of(monkeypatch, rowwise_loop, "run"), request)


@needs_compiler
@quiet
@pytest.mark.slow
@pytest.mark.parametrize("is_cut", [False, True])
def test_compiled_inside_and_outside(is_cut):
    def step(x):
        y = lins[0](x).relu()
        if is_cut:
            torch._dynamo.graph_break()
        return kronecker(y)

    x, lins, kronecker = pairs(), linears(), KroneckerBlock(16)
    compiled = partial(torch.compile, backend="aot_eager")
    expected = step(lins[1](x)).values
    outer = compiled(fused(lambda t: step(lins[1](t))), fullgraph=not is_cut)
    assert_close(outer(x).values, expected, rtol=1e-4, atol=1e-4)
    inner = fused(lambda t: compiled(step)(lins[1](t)), x)
    assert_close(inner.values, expected, rtol=1e-4, atol=1e-4)
