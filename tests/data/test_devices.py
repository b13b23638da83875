"""What an accelerator needs: tensors that stay on it, and a host that seldom waits for it."""

from functools import partial

import pytest
import torch
from helpers import Observer, call, random_batch, randomise
from torch.testing import assert_close

from pyg_univgnn import GraphTensor, backends
from pyg_univgnn.backends.reference import tiles, walks
from pyg_univgnn.data import tables
from pyg_univgnn.nn import IGN, PPGN, KroneckerGNN, UniversalConv, UniversalGNN

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
BUILDERS = {
    **{f"conv-{k}": partial(UniversalConv, 3, 2, 4, order=k, edge_dim=2) for k in (1, 2, 3, 4)},
    **{
        f"{level}-{aggr}": partial(
            UniversalGNN, 3, (2, 2), 2, order=(2, 3), level=level, edge_dim=2, aggr=aggr
        )
        for level in ("graph", "node", "edge")
        for aggr in ("mean", "max")
    },
    **{
        f"{model.__name__}-{level}": partial(model, 3, 16, 2, 2, level=level, edge_dim=2)
        for model in (IGN, PPGN, KroneckerGNN)
        for level in ("graph", "edge")
    },
    "KroneckerGNN-4": partial(KroneckerGNN, 3, 4, 2, 2, order=4, edge_dim=2),
}
kinds = pytest.mark.parametrize("kind", BUILDERS)


class Waits(Observer):
    """Lists the operations for which an accelerator would make the host wait."""

    TAGS = frozenset({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})

    def __init__(self):
        super().__init__()
        self.seen = []

    def observe(self, operation, args, kwargs, result):
        indexing = operation is torch.ops.aten.index.Tensor
        by_ids = indexing and all(ids is None or ids.dtype == torch.long for ids in args[1])
        sized = kwargs.get("output_size") is not None
        from_host = operation is torch.ops.aten.lift_fresh.default
        if from_host or (self.TAGS & set(operation.tags) and not by_ids and not sized):
            self.seen.append(operation)


def step(module, data):
    out = call(module, data)
    return [out, *torch.autograd.grad(out.square().sum(), list(module.parameters()))]


@pytest.fixture
def as_accelerator(monkeypatch):
    monkeypatch.setattr(tables, "free_to_read", lambda tensor: False)
    monkeypatch.setattr(backends, "FASTER", [])


@kinds
@pytest.mark.parametrize("chunk", [1, walks.MIN_CHUNK])
def test_only_the_first_layer_on_a_batch_waits(kind, chunk, as_accelerator, monkeypatch):
    monkeypatch.setattr(walks, "MIN_CHUNK", chunk)
    data, counts, tolist = random_batch([9, 0, 3, 3]), [], torch.Tensor.tolist
    for module in (BUILDERS[kind](), BUILDERS[kind]()):
        with monkeypatch.context() as patch, Waits() as waits:
            patch.setattr(torch.Tensor, "tolist", lambda t: waits.seen.append(t) or tolist(t))
            step(module, data)
        counts.append(len(waits.seen))
    assert counts[0] > 0
    assert counts[1] == 0, waits.seen


@pytest.mark.parametrize("accelerator", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_edges_changed_in_place_are_checked_again(mode, accelerator, request):
    if accelerator:
        request.getfixturevalue("as_accelerator")
    with mode():
        edge_index, batch = torch.tensor([[0], [1]]), torch.tensor([0, 0, 1])
        for expected in ([[0, 1], [0, 0]], [[1, 0], [0, 0]]):
            dense = GraphTensor.from_pyg(None, edge_index, batch=batch).to_list()[0]
            assert dense.squeeze(-1).tolist() == expected
            edge_index[1] = 0
        edge_index[1] = 2
        with pytest.raises(ValueError, match="expected nodes of one graph"):
            GraphTensor.from_pyg(None, edge_index, batch=batch)


@kinds
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_no_tensor_is_made_on_the_default_device(kind, dtype):
    module, data = BUILDERS[kind]().to(dtype), random_batch([4, 0, 1, 3])
    with torch.device("meta"):
        actual = step(module, data)
    assert_close(actual, step(module, data))


def test_accelerators_get_larger_tiles():
    counts = [len(list(tiles.tiles(100, 1, 3, 32, device))) for device in ("cpu", "cuda")]
    assert counts == [64, 1]


@needs_cuda
@kinds
def test_cuda_equals_cpu_across_tiles_and_chunks(kind, monkeypatch):
    monkeypatch.setattr(tiles, "DEVICE_TILE_ENTRIES", 100)
    monkeypatch.setattr(walks, "MIN_CHUNK", 1)
    module, data = randomise(BUILDERS[kind]()), random_batch([6, 0, 1, 3])
    expected = step(module, data)
    assert_close(step(module.cuda(), data.cuda()), expected, check_device=False)


@needs_cuda
@kinds
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_cuda_does_not_synchronise_after_the_first_layer(kind):
    module, data = BUILDERS[kind]().cuda(), random_batch([5, 0, 3, 3]).cuda()
    expected = step(module, data)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = step(module, data)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)
