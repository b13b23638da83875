"""Inside PyG's containers, with ``using_batch`` where they do not hand ``batch`` on."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from threading import Barrier

import pytest
import torch
from helpers import apply, assert_same_values_and_gradients, randomise
from subjects import (
    DENSE,
    HAVE_TWINS,
    OneByOne,
    build,
    every_kind,
    node_level,
    plain_graph,
    right_output,
    rows,
)
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch
from torch_geometric.nn import ASAPooling, DeepGCNLayer, DirGNNConv, GPSConv, SAGPooling, Sequential
from torch_geometric.nn.models.basic_gnn import BasicGNN

from pyg_univgnn import GraphTensor, einsum
from pyg_univgnn.nn import UniversalConv, using_batch

SIZES = [4, 3, 5]


@pytest.fixture
def graphs():
    return [plain_graph(n) for n in SIZES]


@pytest.fixture
def data(graphs):
    return Batch.from_data_list(graphs)


def basic_gnn(layer):
    class Net(BasicGNN):
        supports_edge_weight = supports_edge_attr = True

        def init_conv(self, in_channels, out_channels):
            return layer(in_channels, out_channels)

    return Net(3, 3, num_layers=2, norm="graph_norm")


CONTAINERS = {
    "GPSConv": lambda layer: GPSConv(3, layer(3, 3)),
    "BasicGNN": basic_gnn,
    "DirGNNConv": lambda layer: DirGNNConv(layer(3, 3)),
    "SAGPooling": lambda layer: SAGPooling(3, GNN=layer),
    "ASAPooling": lambda layer: ASAPooling(3, GNN=layer),
}


def call_container(container, data):
    extra = {} if isinstance(container, DirGNNConv) else {"batch": data.batch}
    if isinstance(container, ASAPooling):
        extra["edge_weight"] = torch.linspace(1, 2, data.num_edges, dtype=torch.float64)
    out = container(data.x, data.edge_index, **extra)
    return out[0] if isinstance(out, tuple) else out


def with_twins(container):
    """The same container, with each of our modules replaced by its definition."""
    twin = deepcopy(container, {id(parameter): parameter for parameter in container.parameters()})
    for name, module in container.named_modules():
        if type(module) in HAVE_TWINS:
            parent, _, child = name.rpartition(".")
            setattr(twin.get_submodule(parent), child, OneByOne(module, SIZES))
    return twin


@node_level
@pytest.mark.parametrize("name", CONTAINERS)
@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support", "ignore:Sparse invariant checks")
def test_using_batch_reaches_the_layer(kind, name, data):
    container = randomise(CONTAINERS[name](partial(build, kind)))
    with using_batch(data.batch):
        out = call_container(container, data)
    expected = call_container(with_twins(container), data)
    assert_same_values_and_gradients([out], [expected], list(container.parameters()))
    if kind in DENSE:
        with pytest.raises(ValueError, match="using_batch"):
            call_container(container, data)
    else:
        assert_close(call_container(container, data), expected)


@every_kind
def test_an_explicit_batch_wins_and_so_does_the_inner_block(kind, graphs, data):
    module, wrong = build(kind), torch.zeros_like(data.batch)
    expected = right_output(module, graphs)
    with using_batch(wrong, 7):
        assert_close(rows(apply(module, data.x, data.edge_index, batch=data.batch)), expected)
    with using_batch(data.batch):
        with pytest.raises(KeyError), using_batch(wrong):
            raise KeyError
        assert_close(rows(module(data.x, data.edge_index)), expected)
        with using_batch(None):
            out = module(graphs[0].x, graphs[0].edge_index)
    assert_close(rows(out), right_output(module, graphs[:1]))


def test_using_batch_carries_batch_size_and_serves_from_pyg(data):
    with using_batch(data.batch, 4):
        assert GraphTensor.from_pyg(data.x, data.edge_index).sizes.tolist() == [*SIZES, 0]


def test_a_batch_for_other_nodes_is_refused(graphs, data):
    with using_batch(data.batch), pytest.raises(ValueError, match=r"using_batch.*After pooling"):
        build("conv-2")(graphs[0].x, graphs[0].edge_index)
    with pytest.raises(TypeError, match="using_batch is a DataBatch"), using_batch(data):
        pass


def gradients(module, loss):
    """A reentrant checkpoint does not work with ``torch.autograd.grad``."""
    module.zero_grad()
    loss.backward()
    return [parameter.grad for parameter in module.parameters()]


@node_level
def test_checkpointed_deep_gcn_layer_takes_batch_by_position(kind, graphs, data):
    module = build(kind)
    unused = [None] * (1 if isinstance(module, UniversalConv) else 2)
    rest = [] if kind == "local-conv" else [*unused, data.batch]
    layer = DeepGCNLayer(module, ckpt_grad=True)
    out = layer(data.x.clone().requires_grad_(), data.edge_index, *rest)
    expected = data.x + right_output(module, graphs)
    assert_close(out, expected)
    assert_close(gradients(module, out.square().sum()), gradients(module, expected.square().sum()))


CHECKPOINTS = {
    "DeepGCNLayer": lambda module: DeepGCNLayer(module, block="plain", ckpt_grad=True),
    "not reentrant": lambda module: partial(checkpoint, module, use_reentrant=False),
}

BATCHES = [[0, 0, 1, 1], None, [0, 1, 1, 1]]
CANNOT_TELL = "cannot tell which batch.*inside the checkpoint"


def no_edges():
    return torch.empty(2, 0, dtype=torch.long)


def vector(batch):
    return None if batch is None else torch.tensor(batch)


def features():
    return torch.arange(12.0, dtype=torch.float64).view(4, 3).cos().requires_grad_()


def edgeless_losses(module, batches, edges=no_edges):
    """Only the batch tells the inputs apart, so a wrong one would show in no shape or check."""
    losses = []
    for batch in map(vector, batches):
        with using_batch(batch):
            losses.append(module(features(), edges()).square().sum())
        if batch is not None:
            batch.zero_()  # The caller may reuse the tensor.
    return sum(losses)


@pytest.mark.parametrize("wrap", CHECKPOINTS)
@pytest.mark.parametrize("around_backward", [nullcontext, partial(using_batch, torch.arange(4))])
@pytest.mark.parametrize("edges", [no_edges, lambda: EdgeIndex(torch.tensor([[2], [3]]))])
@pytest.mark.parametrize("kind", ["conv-3", "deep-3-node"])
def test_a_recomputed_layer_gets_the_batch_of_its_first_run(kind, wrap, around_backward, edges):
    module = build(kind)
    expected = gradients(module, edgeless_losses(module, BATCHES, edges))
    loss = edgeless_losses(CHECKPOINTS[wrap](module), BATCHES, edges)
    with around_backward():
        assert_close(gradients(module, loss), expected)


@pytest.mark.parametrize("wrap", CHECKPOINTS)
def test_backward_may_run_on_another_thread_than_forward(wrap):
    """As on a GPU, where autograd has a thread for each device."""
    module = build("conv-2")
    expected = gradients(module, edgeless_losses(module, BATCHES[:1]))
    with using_batch(vector(BATCHES[0])), ThreadPoolExecutor(1) as pool:
        loss = CHECKPOINTS[wrap](module)(features(), no_edges()).square().sum()
        assert_close(pool.submit(gradients, module, loss).result(), expected)


@pytest.mark.parametrize("wrap", CHECKPOINTS)
def test_one_graph_may_come_in_a_new_block_at_each_step(wrap):
    module, edge_index = build("conv-2"), no_edges()
    expected = gradients(module, edgeless_losses(module, BATCHES[:1]))
    for _ in range(3):
        loss = edgeless_losses(CHECKPOINTS[wrap](module), BATCHES[:1], lambda: edge_index)
        assert_close(gradients(module, loss), expected)


@pytest.mark.parametrize("wrap", CHECKPOINTS)
@pytest.mark.parametrize("container", [lambda conv: conv, DirGNNConv])
def test_a_layer_that_ran_in_no_block_takes_none_in_the_backward_pass(wrap, container):
    module = randomise(container(build("conv-2")))
    expected = gradients(module, module(features(), no_edges()).square().sum())
    loss = CHECKPOINTS[wrap](module)(features(), no_edges()).square().sum()
    with using_batch(torch.arange(4)):
        assert_close(gradients(module, loss), expected)


def with_same_edges_in_two_blocks(wrap, module):
    edge_index = no_edges()
    return edgeless_losses(wrap(module), BATCHES[::2], lambda: edge_index)


def with_same_edges_in_a_block_and_in_none(wrap, module):
    edge_index = no_edges()
    edgeless_losses(module, BATCHES[:1], lambda: edge_index)
    return wrap(module)(features(), edge_index).sum()


def with_edges_made_inside(wrap, module):
    return edgeless_losses(wrap(DirGNNConv(module).double()), BATCHES[:1])


def with_a_layer_made_inside(wrap, module):
    return edgeless_losses(wrap(lambda *args: deepcopy(module)(*args)), BATCHES[:1])


@pytest.mark.parametrize("wrap", CHECKPOINTS)
@pytest.mark.parametrize("around_backward", [nullcontext, partial(using_batch, torch.arange(4))])
@pytest.mark.parametrize(
    "forward",
    [
        *(with_same_edges_in_two_blocks, with_same_edges_in_a_block_and_in_none),
        *(with_edges_made_inside, with_a_layer_made_inside),
    ],
)
def test_a_recomputation_whose_batch_is_in_doubt_is_refused(forward, around_backward, wrap):
    loss = forward(CHECKPOINTS[wrap], build("conv-2"))
    with around_backward(), pytest.raises(ValueError, match=CANNOT_TELL):
        loss.backward()


@pytest.mark.parametrize("wrap", CHECKPOINTS)
def test_a_block_inside_the_checkpoint_settles_every_doubt(wrap):
    module, edge_index = randomise(DirGNNConv(build("conv-2"))), no_edges()

    def in_block(x, edge_index, batch):
        with using_batch(batch):
            return module(x, edge_index)

    layer = CHECKPOINTS[wrap](in_block)
    loss = sum(layer(features(), edge_index, vector(batch)).square().sum() for batch in BATCHES)
    with using_batch(torch.arange(4)):
        actual = gradients(module, loss)
    assert_close(actual, gradients(module, edgeless_losses(module, BATCHES)))


@pytest.mark.parametrize("wrap", CHECKPOINTS)
def test_a_set_is_recomputed_with_its_batch(wrap):
    def squared_means(x):
        return einsum("i->j", GraphTensor.from_set(x)).values.square()

    slopes = []
    for function in (squared_means, CHECKPOINTS[wrap](squared_means)):
        with using_batch(vector(BATCHES[0])):
            loss = function(x := features()).sum()
        loss.backward()
        slopes.append(x.grad)
    assert_close(*slopes)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("wrap", [lambda module: module, *CHECKPOINTS.values()])
def test_a_block_inside_a_checkpoint(reentrant, wrap, graphs, data):
    module = build("conv-2")

    def block(x):
        with using_batch(data.batch):
            return wrap(module)(x, data.edge_index)

    out = checkpoint(block, data.x.clone().requires_grad_(), use_reentrant=reentrant)
    expected = right_output(module, graphs)
    assert_close(gradients(module, out.square().sum()), gradients(module, expected.square().sum()))


@pytest.mark.parametrize("wrap", CHECKPOINTS)
def test_recomputation_in_nested_blocks(wrap, data):
    module, x = build("conv-2"), data.x.clone().requires_grad_()

    def loss(layer):
        with using_batch(data.batch):
            h = layer(x, data.edge_index).tanh()
            with using_batch(torch.zeros_like(data.batch)):
                h = layer(h, data.edge_index.clone()).tanh()
            return layer(h, data.edge_index).square().sum()

    expected = gradients(module, loss(module))
    assert_close(gradients(module, loss(CHECKPOINTS[wrap](module))), expected)


# The inner checkpoint warns in the outer one's first run, which is without gradients.
@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("outer", CHECKPOINTS)
@pytest.mark.parametrize("inner", CHECKPOINTS)
def test_nested_checkpoints(outer, inner, graphs, data):
    module, x = build("conv-2"), data.x.clone().requires_grad_()
    layer = CHECKPOINTS[outer](CHECKPOINTS[inner](module))
    with using_batch(data.batch):
        loss = layer(x, data.edge_index).square().sum()
    module(graphs[0].x, graphs[0].edge_index)
    with using_batch(torch.zeros_like(data.batch)):
        module(data.x, data.edge_index.clone())
        actual = gradients(module, loss)
    assert_close(actual, gradients(module, right_output(module, graphs).square().sum()))


def test_threads_keep_their_own_batches(data):
    module, barrier = build("graph"), Barrier(2, timeout=60)

    def count_graphs(batch):
        with using_batch(batch):
            barrier.wait()
            out = module(data.x, data.edge_index)
            barrier.wait()
        return len(out)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(count_graphs, [data.batch, data.batch // 2])) == [3, 2]


@pytest.mark.parametrize("kind", ["conv-3", "graph", "deep-4-graph"])
def test_sequential(kind, graphs, data):
    module = build(kind)
    slots = "edge_attr" if isinstance(module, UniversalConv) else "edge_weight, edge_attr"
    signature = f"x, edge_index, {slots}, batch"
    model = Sequential(signature, [(module, f"{signature} -> x")])
    out = model(data.x, data.edge_index, *[None] * len(slots.split()), data.batch)
    assert_close(out, right_output(module, graphs))

    misplaced = Sequential("x, edge_index, batch", [(module, "x, edge_index, batch -> x")])
    with pytest.raises(TypeError, match="batch=batch"):
        misplaced(data.x, data.edge_index, data.batch)


def test_sequential_of_layers_that_take_no_batch(graphs, data):
    conv, signature = build("local-conv"), "x, edge_index, batch"
    model = Sequential(signature, [(conv, "x, edge_index -> x")])
    assert_close(model(data.x, data.edge_index, data.batch), right_output(conv, graphs))
    with pytest.raises(TypeError, match="takes no batch"):
        Sequential(signature, [(conv, f"{signature} -> x")])(data.x, data.edge_index, data.batch)
