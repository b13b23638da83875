"""A prepared batch gives the results of a raw one, whatever is done to it on the way."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from helpers import call, random_batch, random_graph, randomise
from pickled_objects import FOLDER
from subjects import build, every_kind, run
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.data.data import DataEdgeAttr, DataTensorAttr
from torch_geometric.data.storage import GlobalStorage
from torch_geometric.nn import GCN

from pyg_univgnn import GraphTensor, set_limits
from pyg_univgnn._batch import graphs, prepared, tables
from pyg_univgnn._ops import support
from pyg_univgnn.nn import KroneckerGNN
from pyg_univgnn.transforms import Prepare

SIZES = [5, 0, 3, 4]


def forget():
    GraphTensor.from_pyg(None, torch.zeros(2, 1).long(), hops=1)


def plain(data):
    return copy.copy(data).apply(lambda tensor: tensor + 0)


def saved(data):
    torch.save(data, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = {
    "itself": lambda data: data,
    "clone": lambda data: data.clone(),
    "to": lambda data: data.to("cpu", non_blocking=True).cpu().detach().contiguous(),
    "moved": lambda data: copy.copy(data).apply(lambda each: each.to("cpu", copy=True)),
    "deepcopy": copy.deepcopy,
    "pickle": lambda data: pickle.loads(pickle.dumps(data)),
    "saved": saved,
}
every_copy = pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)


@pytest.fixture(params=["cpu", "device"])
def site(request, monkeypatch):
    """On a device, only a tensor's record of changes is consulted."""
    if request.param == "device":
        monkeypatch.setattr(tables, "free_to_read", lambda tensor: False)
    return request.param


@pytest.fixture
def model():
    return randomise(KroneckerGNN(3, 4, 1, 2, level="graph", hops=2, edge_dim=2, act="tanh"))


def without_indexing(model, data):
    forget()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(support, "search", None)
        patch.setattr(graphs, "sort_graphs", None)
        patch.setattr(tables, "download", None)
        return call(model, data)


@every_kind
def test_every_module_gives_the_raw_result(kind):
    module, data = build(kind, edge_dim=2), random_batch([0, *SIZES, 0])
    expected = run(module, data)
    forget()
    assert_close(run(module, Prepare(hops=[1, 2])(data)), expected)
    assert tables.known_mirror(data.edge_index) is None


@every_copy
def test_copies_stay_prepared(duplicate, site, model):
    data = random_batch(SIZES)
    assert_close(without_indexing(model, duplicate(Prepare(2)(data))), call(model, data))


@every_copy
def test_a_batch_from_inference_mode_stays_prepared_and_trains(duplicate, site, model):
    data = random_batch(SIZES)
    with torch.inference_mode():
        made = duplicate(Prepare(2)(data.clone()))
    for name in ("x", "edge_attr", "edge_weight"):
        made[name] = data[name]
    (out := without_indexing(model, made)).sum().backward()
    assert_close(out, call(model, data))


@pytest.mark.slow
def test_workers_prepare(model):
    dataset = [random_graph(n) for n in range(1, 7)]
    batches = list(DataLoader(dataset, 3, collate_fn=Prepare(2, follow_batch=["x"]), num_workers=1))
    for data, part in zip(batches, (dataset[:3], dataset[3:]), strict=True):
        assert_close(without_indexing(model, data), call(model, Batch.from_data_list(part)))
        assert data.x_batch.equal(data.batch)


def redirect(data):
    data.edge_index[1, :4] = data.edge_index[0, :4]


def through_a_view(data):
    data.edge_index[1][:4].zero_()


def renumber(data):
    data.batch.neg_().add_(len(SIZES) - 1)


def replace_edges(data):
    data.edge_index = data.edge_index.flip(0)


def replace_batch(data):
    data.batch = data.batch.clamp(max=2)


def assign_data(data):
    data.edge_index.data = data.edge_index.flip(0)


def transpose_twice(data):
    data.edge_index.t_().copy_(data.edge_index.flip(1)).t_()


def apply_a_function(data):
    data.apply(lambda ids: ids.clone().flip(0), "edge_index")


def apply_in_place(data):
    data.apply(lambda ids: ids.copy_(ids.flip(0)).clone(), "edge_index")


def add_a_node(data):
    data.x, data.batch = data.x[[*range(sum(SIZES)), 0]], torch.cat([data.batch, data.batch[:1]])


@pytest.mark.parametrize("duplicate", ["itself", "clone", "pickle"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "change",
    [
        *(redirect, through_a_view, renumber, replace_edges, replace_batch),
        *(assign_data, transpose_twice, add_a_node, apply_a_function, apply_in_place),
    ],
)
def test_changes_are_read_again(change, mode, duplicate, site, model):
    with mode():
        data = Prepare(2)(random_batch(SIZES)).clone()
        before = call(model, data)
        change(data)
        after = call(model, COPIES[duplicate](data))
        forget()
        assert_close(after, call(model, plain(data)))
    assert not torch.allclose(after, before)


def test_the_host_sees_a_change_through_numpy_or_the_raw_batch(model):
    raw = random_batch(SIZES)
    data = Prepare(2)(raw)
    raw.edge_index.numpy()[1, 0] = sum(SIZES) - 1
    for each in (data, data.clone(), saved(data)):
        with pytest.raises(ValueError, match="expected nodes of one graph"):
            call(model, each)


def test_other_hops_and_counts_are_found_when_asked_for(site, model):
    data = random_batch(SIZES)
    made = Prepare(1)(data)
    for size in (None, 4, 9):
        expected = call(model, data, batch_size=size)
        forget()
        assert_close(call(model, made, batch_size=size), expected)


def test_tables_of_another_format_are_dropped(monkeypatch):
    state = pickle.dumps(Prepare(2)(random_batch(SIZES)))
    monkeypatch.setattr(prepared, "FORMAT", prepared.FORMAT + 1)
    assert tables.known_mirror(pickle.loads(state).edge_index) is None


def test_pyg_takes_it_as_a_plain_batch():
    data, gcn = random_batch([3, 4]), GCN(3, 4, 2).double()
    made = Prepare(2)(data)
    assert_close(gcn(made.x, made.edge_index), gcn(data.x, data.edge_index))
    assert_close(Batch.from_data_list(made.to_data_list()).edge_index, data.edge_index)
    parts = [Prepare(2)(each) for each in data.to_data_list()]
    assert_close(Batch.from_data_list(parts).edge_index, data.edge_index)
    assert (type(made), made.keys(), repr(made)) == (type(data), data.keys(), repr(data))
    assert type(made.clone().edge_index) is torch.Tensor


def test_one_graph_with_narrow_strided_ids(model):
    data = random_graph(6)
    expected = call(model, data, batch_size=1)
    data.edge_index = data.edge_index.int().t().contiguous().t()
    forget()
    assert_close(call(model, Prepare(2)(data), batch_size=1), expected)


def test_nothing_outlives_the_batch(model):
    data = Prepare(2)(random_batch(SIZES))
    call(model, data)
    found = tables.known_mirror(data.edge_index).found
    alive = [weakref.ref(each) for each in (data.edge_index, *next(iter(found.values())))]
    del data, found
    forget()
    gc.collect()
    assert [each() for each in alive] == [None] * 3


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (Data(edge_index=torch.tensor([[0], [2]]), num_nodes=2), ValueError, "contains node 2"),
        (Data(edge_index=torch.tensor([[0], [-1]]), num_nodes=2), ValueError, "contains -1"),
        (Data(edge_index=torch.zeros(2, 1), num_nodes=2), TypeError, "expected integers"),
        (Data(edge_index=torch.zeros(3, 2).long(), num_nodes=2), ValueError, r"edge_index.t\(\)"),
        (Data(edge_index=EdgeIndex([[0], [1]]), num_nodes=2), TypeError, r"as_tensor\(\)"),
        (
            Data(edge_index=torch.tensor([[0], [1]]), batch=torch.arange(2), num_nodes=2),
            ValueError,
            "one graph",
        ),
        (Data(x=torch.ones(2, 1)), TypeError, "no edge_index"),
        (HeteroData(), TypeError, "one type of edge"),
        ([], TypeError, "a list of them"),
    ],
)
def test_bad_input_is_refused(given, error, message):
    with pytest.raises(error, match=message):
        Prepare(2)(given)


@pytest.mark.parametrize("hops", [0, 1.5, "2", [2, 0]])
def test_hops_are_positive_counts(hops):
    with pytest.raises((TypeError, ValueError), match=r"^hops is"):
        Prepare(hops)


def test_the_size_limit_holds_in_the_search_and_in_the_model(model):
    star = torch.stack([torch.zeros(50_000).long(), 1 + torch.arange(50_000)])
    with pytest.raises(ValueError, match=r"^Prepare on 50001 nodes.*lower hops"):
        Prepare(2, max_degree=None)(Data(edge_index=star, num_nodes=50_001))
    data = Prepare(2)(random_batch(SIZES))
    with set_limits(memory=1000), pytest.raises(ValueError, match="limit on memory"):
        call(model, data)


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_code_takes_it(fullgraph):
    if fullgraph and torch.__version__ < "2.13":
        pytest.skip("an older compiler runs the layers eagerly")
    torch.compiler.reset()

    def pairs(edge_index, batch):
        return GraphTensor.from_pyg(None, edge_index, None, batch, hops=2).values

    compiled = torch.compile(pairs, backend="aot_eager", fullgraph=fullgraph)
    made = Prepare(2)(data := random_batch(SIZES)).clone()
    assert_close(compiled(made.edge_index, made.batch), pairs(data.edge_index, data.batch))


def test_a_change_to_a_clone_leaves_its_source_prepared(site, model):
    data = random_batch(SIZES)
    made = Prepare(2)(data)
    made.clone().edge_index.zero_()
    assert_close(without_indexing(model, made), call(model, data))


@pytest.mark.skipif(not hasattr(torch.serialization, "safe_globals"), reason="needs a new torch")
def test_it_loads_wherever_a_raw_graph_does():
    torch.save(Prepare(hops=2)(graph := random_graph(5)), file := io.BytesIO())
    # The block's end removes all that it was given, even what PyG had allowed before.
    needed = {Data, DataEdgeAttr, DataTensorAttr, GlobalStorage}
    with torch.serialization.safe_globals([*needed - {*torch.serialization.get_safe_globals()}]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert_close(loaded.edge_index, graph.edge_index)


@pytest.mark.skipif(not hasattr(torch.serialization, "safe_globals"), reason="needs a new torch")
def test_so_does_a_graph_that_the_last_release_prepared(model):
    needed = {Data, DataEdgeAttr, DataTensorAttr, GlobalStorage}
    with torch.serialization.safe_globals([*needed - {*torch.serialization.get_safe_globals()}]):
        loaded = torch.load(FOLDER / "prepared-graph-0.9.0.pt", weights_only=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(support, "search", None)
        out = call(model, loaded.clone(), batch_size=1)
    forget()
    assert_close(out, call(model, plain(loaded), batch_size=1))


def test_moving_a_shallow_copy_leaves_its_source_in_place():
    made = Prepare(2)(random_batch(SIZES))
    moved = copy.copy(made).to("meta")
    assert made.edge_index.is_cpu and moved.edge_index.is_meta
    assert tables.known_mirror(moved.edge_index) is tables.known_mirror(made.edge_index) is not None


def test_a_list_of_other_things_names_them():
    with pytest.raises(TypeError, match="holds a tuple"):
        Prepare()([(random_graph(3), 1)])


@pytest.mark.parametrize("is_free", [True, False], ids=["cpu", "device"])
def test_tables_outlive_a_move_to_shared_memory(is_free, monkeypatch):
    monkeypatch.setattr(tables, "free_to_read", lambda _: is_free)
    data = Prepare(hops=2)([random_graph(30) for _ in range(5)])
    pairs = GraphTensor.from_pyg(None, data.edge_index, batch=data.batch, hops=2)
    expected, own = (pairs @ pairs).values, (pairs._support.pairs, pairs._support.nodes)
    litter = [torch.full_like(each.share_memory_(), 1) for each in own for _ in range(20)]
    for each in own:
        assert tables.ids_of(each).tolist() == each.tolist()
    assert_close((pairs @ pairs).values, expected)
    del litter
