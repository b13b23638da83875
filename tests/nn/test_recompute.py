"""A recomputed step gives the gradients of the forward pass that was made, or an error."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from helpers import call, random_batch, randomise
from torch.nn import Linear
from torch.nn.utils import parametrizations
from torch.testing import assert_close

from pyg_univgnn import _recompute, pair_distances
from pyg_univgnn.nn import KroneckerGNN
from pyg_univgnn.nn.parts import link_head

any_hops = pytest.mark.parametrize("hops", [None, 2])
pytestmark = pytest.mark.filterwarnings("ignore:.*pairs in edge_label_index are in edge_index")


def with_norm(norm):
    def change(model):
        for part in list(model.modules()):
            if type(part) is Linear:
                norm(part)

    return change


def with_batch_norm(model):
    for block in model.blocks:
        block.lin_pair = torch.nn.Sequential(block.lin_pair, torch.nn.BatchNorm1d(4))


def with_hook(model):
    for part in model.modules():
        if type(part) is Linear:
            part.register_forward_hook(lambda module, given, out: 2 * out)


def without_hooks(model):
    for part in model.modules():
        part._forward_hooks.clear()


def with_less_dropout(model):
    for part in model.modules():
        if hasattr(part, "dropout"):
            part.dropout = 0.1


def nothing(model):
    pass


# What is done to the model before the forward pass, and between the two passes.
CHANGES = [
    (with_norm(parametrizations.spectral_norm), nothing),
    (with_norm(torch.nn.utils.spectral_norm), nothing),
    (with_batch_norm, torch.nn.Module.eval),
    (nothing, torch.nn.Module.eval),
    (nothing, with_less_dropout),
    (with_hook, without_hooks),
]


def gradients_and_buffers(model, run, between):
    torch.manual_seed(1)
    loss = run(model).square().sum()
    between(model)
    return torch.autograd.grad(loss, list(model.parameters())), list(model.buffers())


@any_hops
@pytest.mark.parametrize(("before", "between"), CHANGES)
def test_layers(hops, before, between):
    stored = KroneckerGNN(3, 4, 4, 2, edge_dim=2, hops=hops, dropout=0.3, act="tanh").double()
    before(stored)
    recomputed, run = deepcopy(randomise(stored)), partial(call, data=random_batch([5, 4]))
    recomputed.ckpt_grad = True
    assert_close(*(gradients_and_buffers(each, run, between) for each in (recomputed, stored)))


@any_hops
@pytest.mark.parametrize(("before", "between"), CHANGES)
def test_links_that_are_answered_in_turns(hops, before, between, monkeypatch):
    monkeypatch.setattr(link_head, "QUERIES", 4)
    stored = KroneckerGNN(3, 4, 1, 2, edge_dim=2, hops=hops, dropout=0.3, level="link").double()
    before(stored)
    recomputed, queries = deepcopy(randomise(stored)), torch.randint(9, (2, 14))
    run = partial(call, data=random_batch([9]), edge_label_index=queries)
    found = gradients_and_buffers(recomputed, run, between)
    monkeypatch.setattr(_recompute, "checkpoint", lambda step, part, **_: step(part))
    assert_close(found, gradients_and_buffers(stored, run, between))


@any_hops
@pytest.mark.parametrize("at_once", [4, 100])
def test_queries_may_change_before_the_backward_pass(hops, at_once, monkeypatch):
    monkeypatch.setattr(link_head, "QUERIES", at_once)
    model = randomise(KroneckerGNN(3, 4, 1, 2, edge_dim=2, hops=hops, level="link"))
    queries = torch.randint(9, (2, 14))
    run = partial(call, data=random_batch([9]), edge_label_index=queries)
    expected = gradients_and_buffers(model, run, nothing)
    assert_close(gradients_and_buffers(model, run, lambda _: queries.numpy().fill(0)), expected)


@pytest.mark.parametrize("name", ["blocks.0.lin_pair", "wide_path.lin_own.3", "pair_weight"])
def test_a_tensor_that_changed_in_place_is_an_error(name):
    model = KroneckerGNN(
        3, 4, 4, edge_dim=2, norm="layer", node_channels=4, ckpt_grad=True
    ).double()
    data = random_batch([5, 4])
    weight = 1 / (1 + pair_distances(data.x, data.batch))
    out = call(model, data, pair_weight=weight)
    with torch.no_grad():
        (weight.values if name == "pair_weight" else model.get_submodule(name).weight).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_each_weight_may_take_its_step_as_soon_as_it_has_its_gradient():
    stored, data = randomise(KroneckerGNN(3, 4, 4, edge_dim=2, hops=2)), random_batch([5, 4])
    recomputed = deepcopy(stored)
    recomputed.ckpt_grad = True
    for model in stored, recomputed:
        for weight in model.parameters():
            optimizer = torch.optim.SGD([weight], 0.1)
            weight.register_post_accumulate_grad_hook(lambda _, step=optimizer.step: step())
        call(model, data).sum().backward()
    assert_close(list(recomputed.parameters()), list(stored.parameters()))
