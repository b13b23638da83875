"""What every public module owes to torch and PyG."""

import io
import pickle
from collections import ChainMap
from copy import deepcopy

import pytest
import torch
from helpers import awake, call, random_batch, randomise
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close
from torch_geometric.nn import MessagePassing

from pyg_univgnn import GraphTensor
from pyg_univgnn.nn import (
    IGN,
    PPGN,
    EquivariantLinear,
    KroneckerConv,
    KroneckerGNN,
    KroneckerLayer,
    UniversalConv,
    UniversalGNN,
    UniversalLayer,
)

BUILDERS = {
    "linear": lambda: EquivariantLinear(6, 2, aggr="sum", basis="orbit"),
    "layer": lambda: UniversalLayer(6, (4, 5), 2, order=(2, 3), out_order=1, act="cos"),
    "kronecker": lambda: KroneckerLayer(6, 4, 2, orders=(2, 2), out_order=2),
    "conv": lambda: UniversalConv(3, 2, 4, order=3, edge_dim=2),
    "model": lambda: UniversalGNN(3, 4, 2, order=3, level="edge", edge_dim=2),
    "deep": lambda: KroneckerGNN(3, 16, 1, 2, order=4, level="graph", edge_dim=2),
    "local-conv": lambda: awake(KroneckerConv(3, 2, edge_dim=2)),
    "ign": lambda: IGN(3, 4, 1, 2, edge_dim=2),
    "local": lambda: KroneckerGNN(3, 4, 1, 2, edge_dim=2, hops=2),
    "ppgn": lambda: PPGN(3, 4, 1, 2, level="edge", edge_dim=2),
}


def dense(name, in_channels, out_channels):
    return {f"{name}.weight": (out_channels, in_channels), f"{name}.bias": (out_channels,)}


SAVED_SHAPES = {
    "linear": {"weight": (15, 6, 2), "bias": (2, 2)},
    "layer": {
        "lift.2.weight": (15, 6, 4),
        "lift.2.bias": (2, 4),
        "lift.3.weight": (52, 6, 5),
        "lift.3.bias": (5, 5),
        "project.2.weight": (5, 4, 2),
        "project.3.weight": (15, 5, 2),
        "bias": (1, 2),
    },
    "kronecker": {
        "lift.0.weight": (15, 6, 4),
        "lift.0.bias": (2, 4),
        "lift.1.weight": (15, 6, 4),
        "lift.1.bias": (2, 4),
        "project.weight": (203, 4, 2),
        "bias": (2, 2),
    },
    "conv": {
        "lift_edges.weight": (52, 3, 4),
        "lift_edges.bias": (5, 4),
        "lift_nodes.weight": (15, 3, 4),
        "project.weight": (15, 4, 2),
        "project.bias": (1, 2),
        "lin_root.weight": (2, 3),
        "lin_walks.weight": (2, 8),
    },
    "model": {
        "layer.lift.3.weight": (52, 6, 4),
        "layer.lift.3.bias": (5, 4),
        "layer.project.3.weight": (52, 4, 2),
        "layer.bias": (2, 2),
    },
    "deep": {
        "embedding.nodes.weight": (16, 4),
        "embedding.edges.weight": (32, 3),
        **ChainMap(*(dense(f"blocks.0.factors.3.{side}", 16, 16) for side in range(2))),
        **ChainMap(*(dense(f"blocks.0.factors.4.{side}", 16, 4) for side in range(5))),
        "blocks.0.lin_products.3.weight": (16, 16),
        "blocks.0.lin_products.4.weight": (16, 4),
        **dense("blocks.0.lin_pair", 16, 16),
        **dense("blocks.0.lin_out", 16, 16),
        **dense("blocks.0.node_in", 16, 32),
        **dense("blocks.0.node_out", 32, 16),
        "features.ends.weight": (32, 4),
        "features.walks.weight": (16, 8),
        "features.hops.weight": (16, 9),
        **dense("head.lin_nodes", 32, 32),
        **dense("head.lin_hidden", 96, 32),
        **dense("lin_out", 32, 2),
    },
    "local-conv": {
        "conv.lin.weight": (2, 3),
        "conv.bias": (2,),
        "pairs.lin_nodes.weight": (16, 3),
        "pairs.lin_paths.weight": (16, 7),
        "pairs.gate_bias": (16,),
        "pairs.lin_edges.weight": (16, 2),
        "pairs.lin_out.weight": (16, 2),
    },
    "local": {
        "embedding.nodes.weight": (4, 4),
        "embedding.edges.weight": (8, 3),
        "lin_hops.weight": (4, 3),
        **ChainMap(*(dense(f"blocks.0.factors.3.{side}", 4, 4) for side in range(2))),
        "blocks.0.lin_products.3.weight": (4, 4),
        **dense("blocks.0.lin_pair", 4, 4),
        **dense("blocks.0.lin_out", 4, 4),
        **dense("blocks.0.node_in", 4, 8),
        **dense("blocks.0.node_out", 8, 4),
        "features.ends.weight": (8, 4),
        "features.walks.weight": (4, 4),
        "wide_path.lin_in.weight": (64, 4),
        "wide_path.lin_ends.0.weight": (4, 64),
        **dense("wide_path.lin_own.0", 64, 64),
        "wide_path.updates.0.lin_pairs.weight": (64, 8),
        **dense("wide_path.updates.0.lin_out", 64, 64),
        **dense("lin_out", 64, 2),
    },
    "ign": {
        "layers.0.weight": (15, 6, 4),
        "layers.0.bias": (2, 4),
        **dense("head.0", 8, 512),
        **dense("head.2", 512, 256),
        **dense("head.4", 256, 2),
    },
    "ppgn": {
        **ChainMap(*(dense(f"blocks.0.factors.{side}.0", 6, 4) for side in range(2))),
        **ChainMap(*(dense(f"blocks.0.factors.{side}.2", 4, 4) for side in range(2))),
        **dense("blocks.0.skip", 10, 4),
        **dense("heads.0", 4, 2),
    },
}

pytestmark = pytest.mark.parametrize("kind", BUILDERS)


def run(module, data):
    if isinstance(module, MessagePassing):
        return call(module, data)
    return module(call(GraphTensor.from_pyg, data).to(module.bias.dtype)).values


def test_saved_names_and_shapes(kind):
    state = BUILDERS[kind]().state_dict()
    shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
    records = {shapes.pop(name) for name in state if name.endswith("_extra_state")}
    assert (shapes, records) == (SAVED_SHAPES[kind], {(512,)})


def test_copies_give_the_same_output(kind):
    module, data, file = randomise(BUILDERS[kind]()), random_batch([4, 2]), io.BytesIO()
    torch.save(module.state_dict(), file)
    file.seek(0)
    loaded = BUILDERS[kind]().double()
    loaded.load_state_dict(torch.load(file, weights_only=True))
    for copy in (loaded, deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(run(copy, data), run(module, data))


def test_weights_are_the_only_state(kind):
    module, data = randomise(BUILDERS[kind]()), random_batch([4, 2])
    averaged = AveragedModel(module, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)
    for _ in range(3):
        averaged.update_parameters(module)
    with torch.device("meta"):
        deferred = BUILDERS[kind]().double()
    deferred.to_empty(device="cpu").load_state_dict(module.state_dict())
    for copy in (averaged.module, deferred, deepcopy(module).type(torch.float64)):
        assert_close(run(copy, data), run(module, data))


def test_hooks_of_inner_maps_run(kind):
    module, data = randomise(BUILDERS[kind]()), random_batch([4, 2])
    linears = [each for each in module.modules() if hasattr(each, "weight")]
    for linear in linears:
        prune.random_unstructured(linear, "weight", amount=0.5)
        torch.nn.init.normal_(linear.weight_orig, std=0.3)
    pruned = run(module, data)
    for linear in linears:
        prune.remove(linear, "weight")
    assert_close(pruned, run(module, data))


def test_reset_forgets_every_parameter(kind):
    trained, new = randomise(BUILDERS[kind](), torch.float32), BUILDERS[kind]()
    for module in (trained, new):
        torch.manual_seed(1)
        module.reset_parameters()
    assert_close(trained.state_dict(), new.state_dict())


@pytest.mark.parametrize("mode", ["autocast", "cast"])
def test_bfloat16_stays_close(kind, mode):
    module, data = BUILDERS[kind](), random_batch([6, 2])
    expected = run(module, data)
    with torch.autocast("cpu", torch.bfloat16, enabled=mode == "autocast"):
        out = run(module.bfloat16() if mode == "cast" else module, data)
    out.sum().backward()
    assert out.dtype == torch.bfloat16
    assert (out - expected).norm() < 0.05 * expected.norm()
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_equals_cpu(kind):
    module, data = randomise(BUILDERS[kind]()), random_batch([4, 0, 1, 3])
    results = []
    for device in ("cpu", "cuda"):
        out = run(module.to(device), data.to(device))
        results.append([out, *torch.autograd.grad(out.square().sum(), list(module.parameters()))])
    assert_close(*results, check_device=False)
