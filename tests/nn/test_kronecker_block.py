"""The public block, alone."""

from functools import partial

import pytest
import torch
from deep_twins import ask_for, twin_of
from helpers import (
    assert_same_values_and_gradients,
    call,
    random_batch,
    random_dense,
    random_graph,
    randomise,
)
from local_twins import within
from torch.nn.utils import prune
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Batch

from pyg_univgnn import GraphTensor, set_limits
from pyg_univgnn.nn import KroneckerBlock, KroneckerGNN


@pytest.mark.parametrize("order", [3, 4])
def test_equals_its_twin(order):
    block, dense = (
        randomise(ask_for(KroneckerBlock, 5, order=order, act="tanh")),
        random_dense([4, 1, 3], 2, 5),
    )
    out = block(GraphTensor.from_list(dense, batch=torch.tensor([2, 0, 0, 1, 2, 0, 2, 0])))
    expected = [twin_of(block)(pairs) for pairs in dense]
    assert_same_values_and_gradients(out.to_list(), expected, [*dense, *block.parameters()])


@pytest.mark.parametrize("order", [3, 4])
@pytest.mark.parametrize("norm", ["graph", "pair"])
@pytest.mark.parametrize("hops", [None, 1, 2])
def test_equals_its_twin_on_any_pairs_with_either_norm(order, norm, hops):
    block = randomise(ask_for(KroneckerBlock, 6, order=order, act="tanh", norm=norm))
    graphs = [random_graph(n).edge_subgraph(torch.arange(n)) for n in (9, 1, 5)]
    x = call(GraphTensor.from_pyg, Batch.from_data_list(graphs), hops=hops)
    x = x.with_values(torch.randn_like(x.values, requires_grad=True))
    masks = [within(graph, hops or torch.inf) for graph in graphs]
    expected = [
        twin_of(block)(pairs, mask) * mask for pairs, mask in zip(x.to_list(), masks, strict=True)
    ]
    assert_same_values_and_gradients(block(x).to_list(), expected, [x.values, *block.parameters()])


def test_dropout_acts_only_in_training():
    block, x = KroneckerBlock(4, dropout=1.0), GraphTensor.from_list([torch.randn(3, 3, 4)])
    assert block(x).values.equal(x.values)
    assert not block.eval()(x).values.equal(x.values)


def test_refuses_what_it_cannot_take():
    block, x = KroneckerBlock(4), GraphTensor.from_list([torch.randn(30, 30, 4)])
    with set_limits(work=block.estimate_cost(30).work - 1):
        for error, message, run in [
            (ValueError, r"KroneckerBlock\(4, order=3\) on one graph of 30", lambda: block(x)),
            (ValueError, "x has order 1", lambda: block(GraphTensor.from_set(x.values))),
            (ValueError, "x has 4 channels, expected 8", lambda: KroneckerBlock(8)(x)),
            (TypeError, "expected a GraphTensor", lambda: block(x.values)),
            (ValueError, "order is 5", lambda: KroneckerBlock(4, order=5)),
            (ValueError, "norm is 'batch'", lambda: KroneckerBlock(4, norm="batch")),
            (ValueError, "channels is -1", lambda: KroneckerBlock(-1)),
        ]:
            with pytest.raises(error, match=message):
                run()


@pytest.mark.parametrize("hops", [None, 2])
def test_a_model_trains_through_checkpoints_of_its_blocks(hops):
    model, data = randomise(KroneckerGNN(3, 4, 2, edge_dim=2, hops=hops)), random_batch([4, 3])
    expected = torch.autograd.grad(call(model, data).sum(), list(model.parameters()))
    for block in model.blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    call(model, data).sum().backward()
    torch.testing.assert_close([weight.grad for weight in model.parameters()], list(expected))


@pytest.mark.parametrize("gated", [False, True])
def test_pace_keeps_the_first_function_and_shortens_the_steps_of_adam(gated):
    x, outputs, steps = GraphTensor.from_list([torch.randn(3, 3, 4)]), [], []
    for pace in 1, 0.25:
        torch.manual_seed(0)
        block = KroneckerBlock(4, gated=gated, act="silu", pace=pace)
        block.reset_parameters()
        weights = block.lin_pair.weight, block.node_in.weight
        before = [weight.clone() for weight in weights]
        outputs.append(block(x).values)
        outputs[-1].square().sum().backward()
        torch.optim.Adam(weights, eps=1e-30).step()
        steps.append([new / old - 1 for new, old in zip(weights, before, strict=True)])
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close([step / 4 for step in steps[0]], steps[1])
    with pytest.raises(ValueError, match="pace is 0"):
        KroneckerBlock(4, pace=0)


@pytest.mark.parametrize("wrap", [weight_norm, lambda layer: prune.identity(layer, "weight")])
def test_a_reset_does_not_scale_weights_that_it_cannot_draw(wrap):
    block, rows = KroneckerBlock(4, pace=0.25), torch.eye(4)
    layer = wrap(block.lin_pair)
    before = layer(rows) - layer.bias
    block.reset_parameters()
    torch.testing.assert_close(layer(rows) - layer.bias, before)


def test_eps_is_an_option_that_a_call_can_override_and_weights_bring():
    block, x = KroneckerBlock(4, eps=0.5), GraphTensor.from_list([torch.randn(3, 3, 4)])
    other = KroneckerBlock(4)
    other.load_state_dict(block.state_dict())
    assert other.eps == 0.5
    torch.testing.assert_close(other(x).values, block(x).values)
    other.eps = 0.1
    torch.testing.assert_close(block(x, 0.1).values, other(x).values)
    assert not torch.allclose(block(x).values, other(x).values)
    with pytest.raises(ValueError, match="eps is -1"):
        KroneckerBlock(4, eps=-1)


@pytest.mark.filterwarnings("ignore")  # Torch has deprecated its own quantization.
@pytest.mark.parametrize("change", ["wrapped", "quantized"])
def test_its_linears_may_be_replaced(change):
    block = KroneckerBlock(16, order=4).float()
    x = GraphTensor.from_list([torch.randn(n, n, 16) for n in (5, 3)]).to(torch.float32)
    expected = block(x).values
    if change == "quantized":
        block = torch.ao.quantization.quantize_dynamic(block, {torch.nn.Linear})
        assert not list(block.parameters())
    else:
        for name in "lin_pair", "lin_out", "node_in", "node_out":
            setattr(block, name, torch.nn.Sequential(getattr(block, name)))
    tolerance = 0.1 if change == "quantized" else 1e-5
    torch.testing.assert_close(block(x).values, expected, rtol=0, atol=tolerance)
