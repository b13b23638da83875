"""A CUDA graph would replay one batch's tables, so a capture is refused."""

import pytest
import torch
from helpers import call, random_batch
from subjects import build, every_kind

from pyg_univgnn import GraphTensor, einsum, graph_norm, update_diagonal
from pyg_univgnn.nn import EquivariantLinear


def start_capture(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)


@every_kind
def test_modules_after_a_warm_up(kind, monkeypatch):
    module, data = build(kind, edge_dim=2), random_batch([4, 3])
    call(module, data)
    start_capture(monkeypatch)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        call(module, data)


@pytest.mark.parametrize(
    "step",
    [
        lambda a: einsum("ij->i", a),
        graph_norm,
        lambda a: update_diagonal(a, torch.sin),
        lambda a: a.at(torch.tensor([[0], [1]])),
        EquivariantLinear(2, 2),
        lambda a: GraphTensor.from_set(a.values),
        lambda a: torch.ops.pyg_univgnn.extent(torch.tensor([3]), 2),
    ],
)
def test_steps_on_a_tensor_from_before_the_capture(step, monkeypatch):
    a = GraphTensor.from_list([torch.randn(3, 3, 2)])
    step(a)
    start_capture(monkeypatch)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        step(a)


@pytest.mark.skipif(not hasattr(torch.Tag, "cudagraph_unsafe"), reason="needs a new torch")
def test_the_compiler_leaves_every_operator_out_of_its_graphs():
    names = [n for n in torch._C._dispatch_get_all_op_names() if n.startswith("pyg_univgnn::")]
    assert len(names) > 20
    for name in names:
        operator = getattr(torch.ops.pyg_univgnn, name.partition("::")[2]).default
        assert torch.Tag.cudagraph_unsafe in operator.tags, name
