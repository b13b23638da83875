import pickle

import pytest
import torch
import twins
from helpers import assert_same_values_and_gradients, forget_batches, random_batch, random_dense
from torch.testing import assert_close
from torch_geometric.nn import DenseGCNConv, GCNConv
from torch_geometric.utils import to_undirected

from pyg_univgnn import GraphTensor, einsum, set_backend
from pyg_univgnn.nn import EquivariantLinear

SIZES = [3, 1, 0, 4, 2, 3, 0]
ORDERS = range(5)


@pytest.mark.parametrize("order", ORDERS)
def test_list_round_trip(order):
    tensors = random_dense(SIZES, order, 2)
    x = GraphTensor.from_list(tensors, SIZES if order == 0 else None)
    assert (x.order, x.sizes.tolist()) == (order, SIZES)
    assert x.values.shape == (sum(n**order for n in SIZES), 2)
    assert_same_values_and_gradients(x.to_list(), tensors, tensors)


def test_rows_are_graphs_at_order_0_and_nodes_at_order_1():
    graphs, nodes = random_dense(SIZES, 0, 2), random_dense(SIZES, 1, 2)
    assert_close(GraphTensor.from_list(graphs, SIZES).values, torch.stack(graphs))
    assert_close(GraphTensor.from_list(nodes).values, torch.cat(nodes))


@pytest.mark.parametrize("order", ORDERS)
def test_padded_round_trip(order):
    tensors = random_dense(SIZES, order, 2)
    dense, mask = GraphTensor.from_list(tensors, SIZES).to_padded()
    assert mask.tolist() == [[slot < n for slot in range(4)] for n in SIZES]
    for padded, tensor, n in zip(dense, tensors, SIZES, strict=True):
        assert_close(padded, torch.nn.functional.pad(tensor, (0, 0) + (0, 4 - n) * order))
    back = GraphTensor.from_padded(dense, mask)
    assert back.sizes.tolist() == SIZES
    assert_same_values_and_gradients(back.to_list(), tensors, tensors)


def test_mask_may_have_holes():
    dense = torch.randn(2, 3, 3, 1)
    mask = torch.tensor([[True, False, True], [False, True, False]])
    assert_close(
        GraphTensor.from_padded(dense, mask).to_list(), [dense[0, ::2, ::2], dense[1, 1:2, 1:2]]
    )


def test_padded_form_feeds_pygs_dense_layers():
    data = random_batch([4, 2, 5])
    edges = to_undirected(data.edge_index[:, data.edge_index[0] != data.edge_index[1]])
    sparse, dense = GCNConv(3, 2).double(), DenseGCNConv(3, 2).double()
    dense.load_state_dict(sparse.state_dict())
    padded, mask = GraphTensor.from_pyg(data.x, edges, batch=data.batch).to_padded()
    out = dense(padded[..., 1:].sum(2), padded[..., 0], mask)
    assert_close(GraphTensor.from_padded(out, mask).values, sparse(data.x, edges))


def test_from_pyg_by_example():
    x = GraphTensor.from_pyg(
        torch.tensor([7.0, 8.0]),
        torch.tensor([[0, 0, 1], [1, 1, 1]]),
        torch.tensor([10.0, 20.0, 40.0]),
    )
    assert x.to_list()[0].permute(2, 0, 1).tolist() == [
        [[0, 2], [0, 1]],
        [[0, 30], [0, 40]],
        [[7, 0], [0, 8]],
    ]


def test_from_pyg_equals_its_twin_on_interleaved_graphs():
    data = random_batch(SIZES)
    shuffle = torch.randperm(data.num_nodes)
    batch, edge_index = data.batch[shuffle], shuffle.argsort()[data.edge_index]
    x, attr, weight = (t.requires_grad_() for t in (data.x, data.edge_attr, data.edge_weight))
    actual = GraphTensor.from_pyg(x, edge_index, attr, batch, len(SIZES), edge_weight=weight)
    edges = twins.adjacency(len(x), edge_index, torch.cat([weight[:, None], attr], dim=1))
    whole = torch.cat([edges, torch.eye(len(x))[..., None] * x], dim=2)
    expected = [whole[batch == graph][:, batch == graph] for graph in range(len(SIZES))]
    assert_same_values_and_gradients(actual.to_list(), expected, [x, attr, weight])


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_from_sparse_and_at_equal_their_twins(order):
    batch = torch.tensor([1, 0, 1, 1, 0])
    members = [torch.tensor([1, 4]), torch.tensor([0, 2, 3])]
    index = torch.cat([nodes[torch.randint(len(nodes), (order, 9))] for nodes in members], dim=1)
    values = torch.randn(18, 2, dtype=torch.float64, requires_grad=True)
    whole = values.new_zeros(*[5] * order, 2).index_put(tuple(index), values, accumulate=True)
    x = GraphTensor.from_sparse(index, values, batch)
    expected = [whole[torch.meshgrid([nodes] * order, indexing="ij")] for nodes in members]
    assert_same_values_and_gradients(
        [*x.to_list(), x.at(index)], [*expected, whole[tuple(index)]], [values]
    )


def test_num_nodes_keeps_isolated_last_nodes():
    index = torch.tensor([[0], [1]])
    assert GraphTensor.from_pyg(None, index).sizes.tolist() == [2]
    assert GraphTensor.from_pyg(None, index, num_nodes=4).sizes.tolist() == [4]
    assert GraphTensor.from_sparse(index, torch.ones(1), num_nodes=4).sizes.tolist() == [4]


def test_with_values_to_and_pickle_keep_the_graphs():
    tensors = [tensor.detach() for tensor in random_dense(SIZES, 2, 2)]
    x = GraphTensor.from_list(tensors)
    assert_close(x.with_values(x.values.exp()).to_list(), [tensor.exp() for tensor in tensors])
    assert_close(x.to(torch.float32).to_list(), [tensor.float() for tensor in tensors])
    assert_close(pickle.loads(pickle.dumps(x)).to_list(), tensors)


def test_tables_are_built_once_for_a_batch():
    data = random_batch([3, 2])
    first, second = (GraphTensor.from_pyg(None, data.edge_index, batch=data.batch) for _ in "12")
    assert first._graphs.layout.select(2, (1, 0)) is second._graphs.layout.select(2, (1, 0))


def test_changes_in_place_are_noticed():
    batch, no_edges = torch.tensor([0, 0, 1]), torch.empty(2, 0, dtype=torch.long)
    before = GraphTensor.from_pyg(None, no_edges, batch=batch)
    batch.numpy()[1] = 1
    after = GraphTensor.from_pyg(None, no_edges, batch=batch)
    after.sizes.zero_()
    assert (before.sizes.tolist(), after.sizes.tolist()) == ([2, 1], [1, 2])


def test_tables_built_for_inference_serve_training(monkeypatch):
    forget_batches(monkeypatch)
    layer, tensors = EquivariantLinear(2, 2, out_order=1).double(), random_dense([3, 2], 2, 2)
    with torch.inference_mode():
        layer(GraphTensor.from_list(tensors))
    assert_same_values_and_gradients(
        layer(GraphTensor.from_list(tensors)).to_list(),
        [twins.linear(layer, tensor, len(tensor)) for tensor in tensors],
        tensors,
    )


def test_torch_func_leaves_nothing_behind():
    x, edge_index = torch.randn(11, 2), torch.tensor([[0], [1]])
    torch.func.grad(lambda x: GraphTensor.from_pyg(x, edge_index).values.sum())(x)
    later = GraphTensor.from_pyg(x, edge_index)
    assert_close(pickle.loads(pickle.dumps(later)).to_list(), later.to_list())


@pytest.mark.parametrize("order", range(4))
@pytest.mark.parametrize("seed", range(5))
def test_batch_brings_back_the_callers_numbering(order, seed):
    torch.manual_seed(seed)
    batch = torch.tensor([0, 2, 5])[torch.randint(3, (9,))]
    index = torch.cartesian_prod(*[torch.arange(9)] * max(order, 1)).view(-1, max(order, 1)).t()
    index = index[:, (batch[index] == batch[index[0]]).all(0)]
    x = GraphTensor.from_sparse(index, torch.randn(index.size(1), 2), batch, 7)
    x = x if order else EquivariantLinear(2, 2, in_order=1, out_order=0)(x)
    for back in (
        GraphTensor.from_padded(*x.to_padded(), x.batch),
        GraphTensor.from_list(x.to_list(), x.sizes, batch=x.batch),
    ):
        assert torch.equal(back.values, x.values)
        assert torch.equal(back.batch, batch)
        assert order == 0 or torch.equal(back.at(index), x.at(index))


@pytest.mark.parametrize("dtype", [torch.long, torch.uint8, torch.bool])
@pytest.mark.parametrize(
    "make",
    [
        lambda v: GraphTensor.from_pyg(v, torch.tensor([[0, 0, 1], [1, 1, 2]]), v),
        lambda v: GraphTensor.from_pyg(v, torch.tensor([[0, 0, 1], [1, 1, 2]]), 0.3 * v.half()),
        lambda v: GraphTensor.from_hyperedges(v, torch.tensor([[0, 0, 1], [1, 1, 2]]), v),
        lambda v: GraphTensor.from_incidence(v, torch.tensor([[0, 1], [0, 0]]), v[:1], order=2),
        lambda v: GraphTensor.from_sparse(torch.tensor([[0, 0, 0]]), v),
        lambda v: GraphTensor.from_set(v),
        lambda v: GraphTensor.from_list([v, v[:1]]),
        lambda v: GraphTensor.from_list([v[0]], [3]),
        lambda v: GraphTensor.from_padded(v[None], torch.ones(1, 3, dtype=torch.bool)),
        lambda v: GraphTensor.from_padded(v, torch.ones(3, 1, dtype=torch.bool)),
        lambda v: GraphTensor.from_set(torch.ones(3)).with_values(v),
    ],
)
def test_integers_and_booleans_are_floats(make, dtype):
    values = torch.tensor([[200, 0], [100, 1], [7, 3]]).to(dtype)
    assert_close(make(values).values, make(values.float()).values, rtol=0, atol=0)


@pytest.mark.parametrize("hops", [None, 2])
def test_it_moves_with_the_data_that_holds_it(hops):
    data = random_batch([4, 3])
    data.pairs = GraphTensor.from_pyg(data.x, data.edge_index, None, data.batch, hops=hops)
    moved = data.clone().to("meta", non_blocking=True).pairs
    assert (moved.device.type, data.pairs.device.type) == ("meta", "cpu")
    with set_backend("torch"):
        assert einsum("ik,kj->i", moved, moved).values.is_meta
    before = data.pairs.values.clone()
    data.clone().pairs.values.zero_()
    assert data.pairs.values.equal(before)
    assert data.requires_grad_("pairs").pairs.values.requires_grad
    assert not data.detach().cpu().contiguous().pairs.values.requires_grad
    assert data.share_memory_().pairs.values.is_shared()


def test_to_takes_the_arguments_of_a_tensors():
    a, like = GraphTensor.from_list([torch.randn(2, 2, 1)]), torch.empty(1, device="meta").half()
    for each in [
        a.to(like),
        a.to(a.to(like)),
        a.to("meta", torch.half, True),
        a.to(device="meta", dtype=torch.half, non_blocking=True),
    ]:
        assert (each.device, each.dtype, each.batch.device) == (
            like.device,
            like.dtype,
            like.device,
        )
    assert a.to("cpu").values is a.values is not a.to("cpu", copy=True).values
