"""What an accelerator needs: tensors that stay on it, few calls, and a host that seldom waits."""

import warnings
from contextlib import contextmanager, nullcontext

import pytest
import torch
from device_cases import BUILDERS, batch_of, forward, kinds, step, use_small_parts
from helpers import Observer, OperationLog, forget_batches, random_batch, randomise
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from pyg_univgnn import GraphTensor, set_backend
from pyg_univgnn._batch import tables
from pyg_univgnn._kernels.reference import tiles
from pyg_univgnn._ops import paths
from pyg_univgnn.nn import (
    KroneckerGNN,
    UniversalConv,
    using_batch,
)
from pyg_univgnn.transforms import Prepare

pytestmark = pytest.mark.filterwarnings("ignore:.*pairs in edge_label_index are in edge_index")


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


@contextmanager
def waits():
    """Those, and the copies to the host, which on a CPU reach no dispatcher."""

    def noting(name):
        method = getattr(torch.Tensor, name)
        return lambda tensor: observer.seen.append(name) or method(tensor)

    with pytest.MonkeyPatch.context() as patch, Waits() as observer:
        for name in ("cpu", "tolist"):
            patch.setattr(torch.Tensor, name, noting(name))
        yield observer.seen


@pytest.fixture
def as_accelerator(monkeypatch):
    for module in (tables, paths):
        monkeypatch.setattr(module, "free_to_read", lambda tensor: False)
    forget_batches(monkeypatch)
    with set_backend("torch"):
        yield


@kinds
@pytest.mark.parametrize("parts", ["large", "small"])
def test_a_raw_batch_waits_once_for_each_tensor_of_ids(kind, parts, as_accelerator, monkeypatch):
    if parts == "small":
        use_small_parts(monkeypatch)
    step(BUILDERS[kind](), batch_of([2]))  # The first step of a process uploads some constants.
    data, found = batch_of([9, 0, 3, 3]), []
    for module in (BUILDERS[kind](), BUILDERS[kind]()):
        with waits() as seen:
            step(module, data)
        found.append(seen)
    takes_no_batch = kind in ("KroneckerConv", "WithPairs")
    assert found == [["cpu"] * (1 if takes_no_batch else 2 + ("link" in kind)), []]


@pytest.mark.parametrize("prepare", [lambda data: data, Prepare(hops=2)])
@pytest.mark.parametrize("name", ["edge_index", "batch", "edge_label_index"])
def test_a_write_that_torch_does_not_record_is_an_error(name, prepare, as_accelerator):
    data = random_batch([5, 3])
    data.edge_label_index = torch.tensor([[0, 1], [2, 3]])
    model, data = KroneckerGNN(3, 4, 1, level="link", hops=2).eval(), prepare(data)
    given = {key: data[key] for key in ("x", "edge_index", "batch", "edge_label_index")}
    model(**given)
    data[name].data.zero_()
    with pytest.raises(RuntimeError, match=r"overwritten.*clone"):
        model(**given)
    model(**given | {name: data[name].clone()})


@kinds
def test_a_prepared_batch_never_waits(kind, as_accelerator):
    module, data = BUILDERS[kind](), batch_of([9, 0, 3, 3], prepare=True)
    step(module, batch_of([2]))
    copy = data.clone()  # The oldest torch cannot make it under an observer.
    with waits() as seen:
        step(module, copy)
    assert seen == []


@kinds
def test_a_prepared_batch_runs_on_a_device_that_cannot_be_read(kind, monkeypatch):
    """The meta device also refuses most tensors that were left on the host."""
    if "options" in kind and torch.__version__ < "2.5":
        pytest.skip("this torch has no checkpoints on the meta device")
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # It has none.
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    module, data = BUILDERS[kind](), batch_of([9, 0, 3, 4], prepare=True)
    shapes = [each.shape for each in step(module, data)]
    assert [each.shape for each in step(module.to("meta"), data.to("meta"))] == shapes


@pytest.mark.parametrize("kind", ["KroneckerGNN-graph", "local-graph", "conv-3"])
def test_a_prepared_batch_never_waits_in_inference_mode(kind, as_accelerator):
    step(module := BUILDERS[kind](), batch_of([2]))
    with torch.inference_mode():
        data = batch_of([9, 0, 3, 3], prepare=True).clone()
        with waits() as seen:
            forward(module, data), forward(module, data)
    assert seen == []


def test_narrow_links_and_a_checkpoint_add_no_wait(as_accelerator):
    data, conv = random_batch([5, 3]), randomise(UniversalConv(3, 3))
    data.edge_label_index = data.edge_index[:, :2].flip(0).int()
    model = randomise(KroneckerGNN(3, 4, 1, level="link"))
    for _ in range(2):  # The first uploads constants.
        own = Prepare()(data.clone())
        given = own.x, own.edge_index
        with waits() as seen, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model._warned_of_leak = False
            model(*given, batch=own.batch, edge_label_index=own.edge_label_index)
            with using_batch(own.batch):
                out = checkpoint(conv, *given, use_reentrant=False)
            out.sum().backward()
    assert seen == []


def test_many_walks_are_priced_without_a_wait(as_accelerator):
    module, data = BUILDERS["conv-4"](), batch_of([4] * 300, prepare=True)
    step(module, batch_of([2]))
    with waits() as seen, torch.no_grad():
        forward(module, data)
    assert seen == []


def test_signals_add_no_wait(as_accelerator):
    module, data = BUILDERS["local-graph"](), batch_of([5, 3], prepare=True)
    data.x = torch.randn(2, 8, 3)
    with waits() as seen:
        step(module, data)
    assert seen == []


@kinds
@pytest.mark.parametrize("parts", ["large", "small"])
def test_the_calls_of_a_device_give_the_results_of_a_cpu(kind, parts, request, monkeypatch):
    module, data = randomise(BUILDERS[kind]()), batch_of([6, 0, 1, 3, 5, 3])
    expected = step(module, data)
    request.getfixturevalue("as_accelerator")
    if parts == "small":
        use_small_parts(monkeypatch)
    assert_close(step(module, data), expected)


@pytest.mark.parametrize(
    "kind",
    [
        *("conv-2", "conv-3", "conv-4", "node-mean", "edge-max", "IGN-graph", "PPGN-graph"),
        *("KroneckerGNN-graph", "KroneckerGNN-4", "KroneckerConv", "local-graph", "local-4"),
        "WithPairs",
    ],
)
def test_calls_do_not_grow_with_the_graphs_or_their_sizes(kind, as_accelerator):
    module, counts = BUILDERS[kind](), []
    for sizes in ([8] * 2, [8] * 32, [1 + place % 20 for place in range(32)]):
        data = batch_of(sizes)
        with OperationLog() as log:
            step(module, data)
        counts.append(log.count)
    assert counts[1] <= 1.05 * counts[0]
    assert counts[2] <= 1.2 * counts[1]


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
    module, data = BUILDERS[kind]().to(dtype), batch_of([4, 0, 1, 3])
    with torch.device("meta"):
        actual = step(module, data)
    assert_close(actual, step(module, data))


def test_accelerators_get_larger_tiles():
    counts = [len(list(tiles.tiles(100, 1, 3, 32, device))) for device in ("cpu", "cuda")]
    assert counts == [64, 1]
