"""A graph's tables are built once, and live no longer than the graph."""

import gc
import weakref

import pytest
import torch
from helpers import awake, call, forget_batches, random_batch
from subjects import build
from torch_geometric import EdgeIndex
from torch_geometric.utils import to_torch_coo_tensor
from traced import needs_compiler, quiet

from pyg_univgnn import GraphTensor, pair_distances
from pyg_univgnn._batch import layout, reading
from pyg_univgnn._batch.tables import RECENT_BATCHES, TableOwner
from pyg_univgnn._ops import support as support_op
from pyg_univgnn.nn import KroneckerConv, KroneckerGNN, using_batch
from pyg_univgnn.transforms import Prepare

some_kinds = pytest.mark.parametrize(
    "kind", ["conv-3", "deep-4-graph", "local-conv", "local-3-node", "local-all-graph"]
)


@pytest.fixture
def owners(monkeypatch):
    """Weak references to all that holds tables, which must go without the collector's help."""
    made, construct = [], TableOwner.__init__
    monkeypatch.setattr(layout, "KEPT_TRIPLES", -1)  # These small graphs stand for large ones.
    forget_batches(monkeypatch)
    monkeypatch.setattr(
        TableOwner, "__init__", lambda o: made.append(weakref.ref(o)) or construct(o)
    )
    gc.collect()
    gc.disable()
    yield made
    gc.enable()


@pytest.fixture
def searches(monkeypatch):
    made, search = [], support_op.search
    forget_batches(monkeypatch)
    monkeypatch.setattr(support_op, "search", lambda *args: made.append(args[3]) or search(*args))
    return made


def alive(references):
    return [type(each()).__name__ for each in references if each() is not None]


@pytest.mark.parametrize(("edges", "trains"), [(12, False), (13, False), (13, True)])
def test_inference_keeps_no_tables_of_a_huge_graph(edges, trains, owners, monkeypatch):
    monkeypatch.setattr(reading, "MOST_KEPT_EDGES", 12)
    x, edge_index = torch.randn(9, 3), torch.randint(9, (2, edges))
    with torch.set_grad_enabled(trains):
        KroneckerConv(3, 3)(x, edge_index)
    assert bool(alive(owners)) == (trains or edges == 12)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(
    "form",
    [torch.clone, torch.Tensor.int, EdgeIndex, lambda index: to_torch_coo_tensor(index, size=9)],
)
def test_graphs_that_take_turns_are_searched_once(form, searches):
    conv, x = awake(KroneckerConv(3, 3)), torch.randn(9, 3)
    graphs = [form(torch.randint(9, (2, 12))) for _ in range(3)]
    for edges in graphs * 3:
        conv(x, edges).sum().backward()
    assert len(searches) == 3


def test_callers_with_and_without_batch_share_a_search(searches):
    data, model = random_batch([4, 5]), build("local-all-graph", edge_dim=2)
    model.estimate_cost([4, 5], data.edge_index)
    for module in [model, build("local-conv", edge_dim=2)] * 2:
        call(module, data)
    assert searches == [2]


@needs_compiler
@quiet
@pytest.mark.slow
def test_compiled_code_searches_a_graph_once(searches):
    conv = torch.compile(awake(KroneckerConv(3, 3)), fullgraph=True, backend="aot_eager")
    for edges in [torch.randint(9, (2, 12)) for _ in range(2)] * 3:
        conv(torch.randn(9, 3), edges).sum().backward()
    assert len(searches) == 2


@some_kinds
@pytest.mark.parametrize("prepare", [lambda data: data, Prepare(hops=2)])
def test_a_deleted_graph_leaves_no_tables(kind, prepare, owners):
    module, data = build(kind, edge_dim=2), prepare(random_batch([4, 7]))
    module.ckpt_grad = False  # Torch's checkpoint leaves cycles, for the collector.
    call(module, data).sum().backward()
    assert alive(owners)
    del data
    assert alive(owners) == []


def test_nor_does_one_that_came_through_pair_attr_or_using_batch(owners):
    model, data = KroneckerGNN(3, 4, 1, pair_dim=1, walk_length=2).double(), random_batch([4, 7])
    model(data.x, data.edge_index, pair_attr=pair_distances(data.x, data.batch))
    with using_batch(data.batch):
        GraphTensor.from_pyg(data.x, data.edge_index, hops=2).to("meta")
    del data
    assert alive(owners) == []


def test_a_list_of_batches_keeps_the_tables_of_a_few(owners):
    conv, batches = build("local-conv", edge_dim=2), [random_batch([5, 6]) for _ in range(30)]
    for data in batches:
        call(conv, data)
    assert alive(owners).count("Support") == RECENT_BATCHES


@pytest.mark.parametrize(("n", "is_kept"), [(101, True), (102, False)])
def test_only_a_small_layout_outlives_its_batch(n, is_kept):
    pairs = GraphTensor.from_list([torch.ones(n, n, 1)])
    kept = weakref.ref(pairs._graphs.layout)
    del pairs
    gc.collect()
    assert (kept() is not None) == is_kept
