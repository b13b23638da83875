"""The models, the batches and the device that the tests of accelerators share.

In a *rehearsal*, which ``python -m benchmarks.gpu_check --rehearse`` starts, the CPU stands in for
the CUDA device.
"""

import os
from functools import partial

import pytest
import torch
from helpers import awake, call, random_batch
from torch_geometric.nn import GINEConv

from pyg_univgnn._kernels.reference import local_product, tiles, walks
from pyg_univgnn.nn import (
    IGN,
    PPGN,
    KroneckerConv,
    KroneckerGNN,
    UniversalConv,
    UniversalGNN,
    WithPairs,
)
from pyg_univgnn.transforms import Prepare

IS_REHEARSAL = os.environ.get("PYG_UNIVGNN_REHEARSAL") == "1"
DEVICE = torch.device("cpu" if IS_REHEARSAL else "cuda")

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
needs_cuda_or_rehearsal = pytest.mark.skipif(
    not (IS_REHEARSAL or torch.cuda.is_available()), reason="needs a CUDA device"
)


class Wrapped(torch.nn.Module):
    """A wrapped ``GINEConv``, on the arguments that all the other models take."""

    def __init__(self):
        super().__init__()
        self.conv = WithPairs(GINEConv(torch.nn.Linear(3, 3), edge_dim=2), edge_dim=2)

    def forward(self, x, edge_index, edge_attr, **others):
        dtype = self.conv.nn.weight.dtype
        return self.conv(x.to(dtype), edge_index, edge_attr.to(dtype))


deep = partial(KroneckerGNN, 3, 4, 2, 2, edge_dim=2)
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
    "KroneckerGNN-4": partial(deep, order=4),
    "KroneckerGNN-options": partial(deep, walk_length=3, node_channels=4, ckpt_grad=True),
    "KroneckerGNN-link": partial(deep, level="link"),
    "KroneckerConv": lambda: awake(KroneckerConv(3, 2, edge_dim=2)),
    "WithPairs": lambda: awake(Wrapped()),
    "local-graph": partial(deep, hops=2, level="graph"),
    "local-4": partial(deep, hops=2, order=4, level="edge"),
    "local-options": partial(deep, hops=1, walk_length=4, gated=True, ckpt_grad=True),
    "local-link": partial(deep, hops=2, level="link"),
}
kinds = pytest.mark.parametrize("kind", BUILDERS)


def batch_of(sizes, prepare=False):
    data = random_batch(sizes)
    data.edge_label_index = torch.stack(
        [data.edge_index[0], data.ptr[data.batch[data.edge_index[0]]]]
    )
    return Prepare(hops=2)(data) if prepare else data


def forward(module, data):
    is_link = getattr(module, "level", None) == "link"
    return call(module, data, **({"edge_label_index": data.edge_label_index} if is_link else {}))


def step(module, data):
    out = forward(module, data)
    return [out, *torch.autograd.grad(out.square().sum(), list(module.parameters()))]


def use_small_parts(monkeypatch):
    """Make small graphs take several tiles and turns, as large ones do."""
    monkeypatch.setattr(tiles, "DEVICE_TILE_ENTRIES", 10_000)
    monkeypatch.setattr(walks, "MIN_CHUNK", 1)
    monkeypatch.setattr(local_product, "DEVICE_ENTRIES", 20_000)
    monkeypatch.setattr(local_product, "KEPT", 0)


def to_device(data):
    """Return a copy on the device, moved as a loader with ``pin_memory=True`` would move it."""
    copy = data.clone()
    return copy if IS_REHEARSAL else copy.pin_memory().to(DEVICE, non_blocking=True)


def repair_interpreter(monkeypatch):
    """Let Triton 3.6's interpreter run a loop whose length is an argument.

    It calls ``int`` on an array of one entry, which is an error from NumPy 2.4 on.
    """
    import triton
    from triton.runtime import interpreter

    if not triton.__version__.startswith("3.6."):
        return
    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):
        patch_tensor(tensor, scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_with_index)
