"""``WithPairs`` takes any convolution, and leaves the meaning of its calls and attributes alone."""

import pickle
import sys
from collections import namedtuple
from copy import deepcopy

import pytest
import torch
from torch import distributed
from torch.nn import Linear, Module, Sequential, ZeroPad1d
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch_geometric import EdgeIndex, nn
from torch_geometric.data import Data
from wrapped import (
    SPARSE_WARNINGS,
    adjacency,
    assert_differs,
    beside,
    correction,
    same,
    some_edges,
    trained,
    wrap,
)

from pyg_univgnn.nn import KroneckerConv, WithPairs
from pyg_univgnn.testing import assert_batch_independent, assert_equivariant

pytestmark = pytest.mark.filterwarnings(SPARSE_WARNINGS)

CONVS = {
    "gcn": (lambda: nn.GCNConv(4, 8), "x edge_index edge_weight"),
    "lazy-sage": (lambda: nn.SAGEConv((-1, -1), 8), "x edge_index"),
    "gat": (lambda: nn.GATConv(4, 4, heads=2, edge_dim=3), "x edge_index edge_attr"),
    "gine": (lambda: nn.GINEConv(nn.MLP([4, 6, 8]), edge_dim=3), "x edge_index edge_attr"),
    "appnp": (lambda: nn.APPNP(2, 0.1), "x edge_index"),
    "gcn2": (lambda: nn.GCN2Conv(4, 0.1), "x x_0 edge_index"),
    "edge": (lambda: nn.EdgeConv(Linear(8, 5)), "x edge_index"),
    "point": (lambda: nn.PointNetConv(Linear(7, 8)), "x pos edge_index"),
    "mix-hop": (lambda: nn.MixHopConv(4, 2), "x edge_index"),
    "rgcn": (lambda: nn.RGCNConv(4, 8, 3), "x edge_index edge_type"),
    "rgcn-ids": (lambda: nn.RGCNConv(9, 8, 3), "ids edge_index edge_type"),
    "rgcn-none": (lambda: nn.RGCNConv(9, 8, 3), "none edge_index edge_type"),
    "dna": (lambda: nn.DNAConv(4), "layers edge_index"),
    "gps": (lambda: nn.GPSConv(4, nn.GCNConv(4, 4)), "x edge_index"),
    "model": (lambda: nn.GraphSAGE(4, 6, 2, 8), "x edge_index"),
    "nested": (lambda: WithPairs(nn.GCNConv(4, 8), hops=1), "x edge_index"),
}
every_conv = pytest.mark.parametrize("kind", CONVS)


def build(kind):
    return CONVS[kind][0]()


def arguments(kind):
    values = {
        "x": torch.randn(9, 4),
        "x_0": torch.randn(9, 4),
        "layers": torch.randn(9, 2, 4),
        "ids": torch.randperm(9),
        "none": None,
        "pos": torch.randn(9, 3),
        "edge_index": some_edges(),
        "edge_weight": torch.rand(30),
        "edge_attr": torch.randn(30, 3),
        "edge_type": torch.arange(30) % 3,
    }
    return [values[name] for name in CONVS[kind][1].split()]


class Custom(Module):
    """Returns a function of its input."""

    def __init__(self, function=lambda x: x):
        super().__init__()
        self.function = function

    def forward(self, x, adj_t, edge_weight=None):
        return self.function(x)


@every_conv
def test_a_script_starts_exactly_as_without_the_wrapper(kind):
    args, runs = arguments(kind), []
    for around in lambda conv: conv, WithPairs:
        torch.manual_seed(1)
        module = around(build(kind))
        first = module(*args)
        module.reset_parameters()
        runs.append([first, module(*args), torch.get_rng_state()])
    assert_close(*runs, rtol=0, atol=0)


@every_conv
def test_an_earlier_optimiser_trains_all_of_the_branch_and_copies_keep_it(kind):
    module, args = WithPairs(build(kind)).eval(), arguments(kind)
    optimizer = torch.optim.Adam(module.parameters(), 0.1)
    target = torch.randn_like(module(*args))
    before = deepcopy(module.pairs)
    for _ in range(3):
        optimizer.zero_grad()
        (module(*args) - target).square().mean().backward()
        optimizer.step()
    for old, new in zip(before.parameters(), module.pairs.parameters(), strict=True):
        assert not (old.numel() and old.equal(new))
    correction(module, *args)

    loaded = WithPairs(build(kind)).eval()
    loaded.load_state_dict(module.state_dict())
    for copy in loaded, deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert copy(*args).equal(module(*args))
    module.reset_parameters()
    assert module(*args).equal(module.conv(*args))


@pytest.mark.parametrize("kind", ["gcn", "gat", "gine", "edge", "point", "mix-hop", "gps"])
def test_the_weights_have_their_shapes_at_once_and_each_gets_a_gradient(kind):
    """``DistributedDataParallel`` needs both, also on a batch without edges."""
    module, args = WithPairs(build(kind)), arguments(kind)
    shapes = [weight.shape for weight in module.parameters()]
    names = CONVS[kind][1].split()
    no_edges = [
        value[:, :0] if name == "edge_index" else value[:0] if "edge" in name else value
        for name, value in zip(names, args, strict=True)
    ]
    for given in args, no_edges:
        module.zero_grad()
        module(*given).sum().backward()
        assert [weight.grad.shape for weight in module.parameters()] == shapes


@pytest.mark.skipif(not distributed.is_available(), reason="needs torch.distributed")
def test_a_wrong_guess_of_the_widths_is_corrected_only_before_distribution(monkeypatch, tmp_path):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    module, args = WithPairs(Custom(Sequential(ZeroPad1d(2), Linear(8, 4)))), arguments("appnp")
    distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    try:
        with pytest.raises(RuntimeError, match="Call the model once before"):
            DistributedDataParallel(module)(*args)
        module(*args)
        parallel = DistributedDataParallel(module)
        for _ in range(2):  # The second step would report an unused weight.
            parallel(*args).sum().backward()
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("kind", ["gine", "gps", "lazy-sage", "kronecker", "lazy-kronecker"])
def test_weights_saved_without_the_wrapper_reach_the_convolution(kind):
    if "kronecker" in kind:
        new, kind = KroneckerConv(-1 if "lazy" in kind else 4, 8), "gcn"
    else:
        new = WithPairs(build(kind))
    bare, given = build(kind).eval(), arguments(kind)
    expected = bare(*given)
    result = Sequential(new).load_state_dict(Sequential(bare).state_dict(), strict=False)
    assert not result.unexpected_keys and not any(".conv." in key for key in result.missing_keys)
    same(new.eval()(*given), expected)


def test_lazy_widths_survive_copies():
    module = WithPairs(nn.SAGEConv(-1, 8), edge_dim=-1)
    x, edge_index, edge_attr = arguments("gat")
    loaded = WithPairs(nn.SAGEConv(-1, 8), edge_dim=-1)
    loaded.load_state_dict(module.state_dict())
    for copy in loaded, deepcopy(module), pickle.loads(pickle.dumps(module)):
        with torch.no_grad():
            copy(x, edge_index, edge_attr=edge_attr)
        trained(copy)(x, edge_index, edge_attr=edge_attr).sum().backward()
        assert all(weight.grad.any() for weight in copy.parameters())
        assert (copy.in_channels, copy.edge_dim) == (4, 3)
    module.load_state_dict(copy.state_dict())
    assert module(x, edge_index, edge_attr=edge_attr).equal(
        copy(x, edge_index, edge_attr=edge_attr)
    )


def test_one_branch_does_not_serve_two_widths():
    module, (x, edge_index) = WithPairs(nn.LGConv()), arguments("appnp")
    module(x, edge_index)
    with pytest.raises(ValueError, match=r"x has 3 channels.* 4"):
        module(x[:, :3], edge_index)


def test_repr_is_the_call():
    assert repr(WithPairs(nn.GCNConv(4, 8))) == "WithPairs(GCNConv(4, 8))"
    options = "hops=1, max_degree=None, edge_dim=3, pair_channels=8"
    module = WithPairs(nn.LGConv(), hops=1, max_degree=None, edge_dim=3, pair_channels=8)
    assert repr(module) == f"WithPairs(LGConv(), {options})"


def test_it_has_the_attributes_of_the_convolution():
    conv = nn.GATConv((4, 6), 8, heads=2, aggr="mean", flow="target_to_source")
    module = WithPairs(conv)
    for name in "in_channels", "out_channels", "heads", "aggr", "flow", "node_dim":
        assert getattr(module, name) == getattr(conv, name)
    assert module.att_src is conv.att_src and module.aggr_module is conv.aggr_module
    changes = {"dropout": 0.5, "flow": "source_to_target", "fuse": True, "decomposed_layers": 2}
    for name, value in (changes | {"bias": None}).items():
        setattr(module, name, value)
        assert getattr(conv, name) == getattr(module, name) == value
    module.note = 1
    assert not hasattr(conv, "note") and not hasattr(module, "absent")
    assert not hasattr(WithPairs(nn.LGConv()), "out_channels")


def test_it_joins_a_convolution_in_its_mode_and_precision():
    module, (x, edge_index) = wrap(nn.SAGEConv(4, 8).double().eval()), arguments("appnp")
    assert not any(part.training for part in module.modules())
    assert {weight.dtype for weight in module.parameters()} == {torch.float64}
    correction(module, x.double(), edge_index)
    with torch.autocast("cpu"):
        assert module.float()(x, edge_index).dtype == module.conv(x, edge_index).dtype


def test_a_message_hook_runs_once_even_if_it_is_on_every_module():
    module, (x, edge_index), seen = wrap(nn.GraphConv(4, 8)), arguments("appnp"), []

    def silence(module, inputs, messages):
        seen.append(module)
        return 0 * messages

    before, handle = module(x, edge_index), module.register_message_forward_hook(silence)
    added = correction(module, x, edge_index)
    same(module(x, edge_index), module.conv(x, edge_index[:, :0]) + added)
    handle.remove()
    assert seen[0] is module and module(x, edge_index).equal(before)
    seen.clear()
    for part in module, module.conv:
        part.register_message_forward_hook(silence)
    module(x, edge_index)
    assert len(seen) == 1
    with pytest.raises(TypeError, match="no messages"):
        WithPairs(build("gps")).register_message_forward_hook(silence)


def test_edge_attr_reaches_the_pairs_only_with_edge_dim():
    x, edge_index, edge_attr = arguments("gat")
    blind, seeing = wrap(build("gat")), wrap(build("gat"), edge_dim=3)
    same(*(correction(blind, x, edge_index, attr) for attr in (edge_attr, -edge_attr)))
    assert_differs(*(correction(seeing, x, edge_index, attr) for attr in (edge_attr, -edge_attr)))
    with pytest.raises(ValueError, match=r"edge_attr.*edge_dim"):
        seeing(x, edge_index)

    # It is kept from a convolution that has no such argument, but not from one that passes it on.
    inner = nn.GINEConv(Linear(4, 8), edge_dim=3)
    for conv in nn.SAGEConv(4, 8), nn.GPSConv(4, nn.GINEConv(Linear(4, 4), edge_dim=3)), inner:
        module = wrap(conv, edge_dim=3)
        assert_differs(*(module(x, edge_index, edge_attr=a) for a in (edge_attr, -edge_attr)))


def test_edge_attr_may_follow_the_arguments_of_the_convolution():
    """``Sequential`` passes everything by position."""
    x, edge_index, edge_attr = arguments("gat")
    for conv, weights in (nn.SAGEConv(4, 8), []), (nn.GCNConv(4, 8), [torch.rand(30)]):
        module, args = wrap(conv, edge_dim=3), (x, edge_index, *weights)
        assert module(*args, edge_attr).equal(module(*args, edge_attr=edge_attr))


def test_only_the_first_item_of_a_tuple_is_corrected():
    module, args = wrap(build("gat")), arguments("gat")
    out, attention = module(*args, return_attention_weights=True)
    assert out.equal(module(*args))
    assert_close(attention, module.conv(*args, return_attention_weights=True)[1])
    named = namedtuple("named", "out rest")
    assert WithPairs(Custom(lambda x: named(x, 7)))(*args[:2]).rest == 7


@pytest.mark.parametrize("node_dim", [-2, 0])
def test_each_signal_on_a_static_graph_is_corrected_alone(node_dim):
    """There are as many signals as nodes, so the shape does not tell the two apart."""
    module, edge_index = WithPairs(nn.SimpleConv(node_dim=node_dim)), some_edges()
    x, axis = torch.randn(9, 9, 4), 0 if node_dim else 1
    module(x, edge_index)
    trained(module)
    alone = [correction(module, signal, edge_index) for signal in x.unbind(axis)]
    same(correction(module, x, edge_index), torch.stack(alone, axis))


def test_the_pairs_follow_the_flow():
    module, x, edge_index = wrap(nn.GraphConv(4, 4)), torch.randn(9, 4), some_edges(9, 6)
    against = beside(module, nn.GraphConv(4, 4, flow="target_to_source"))
    for nodes in x, (x, torch.randn(9, 4)), (x, None):
        same(correction(against, nodes, edge_index.flip(0)), correction(module, nodes, edge_index))
    assert_differs(correction(against, x, edge_index), correction(module, x, edge_index))

    # A layer with a propagate of its own orders the sides as the rows of edge_index.
    class Plain(nn.MessagePassing):
        def forward(self, x, edge_index):
            return self.propagate(edge_index, x=x)

        def propagate(self, *args, **kwargs):
            return nn.MessagePassing.propagate(self, *args, **kwargs)

    against, targets = beside(module, Plain(flow="target_to_source")), torch.randn(6, 4)
    expected = correction(module, (x, targets), edge_index)
    same(correction(against, (targets, x), edge_index.flip(0)), expected)


def test_kronecker_conv_reads_the_sizes_of_an_edge_index_against_the_flow():
    module, x = trained(KroneckerConv(4, 8, flow="target_to_source")), torch.randn(9, 4)
    edge_index = some_edges(9, 6).flip(0)
    expected = module((None, x), edge_index, size=(6, 9))
    same(module((None, x), EdgeIndex(edge_index, sparse_size=(6, 9))), expected)


@pytest.mark.parametrize("kind", ["gcn", "gine", "point", "rgcn"])
def test_the_checks_of_symmetry_see_through_the_wrapper(kind):
    names = CONVS[kind][1].split()
    graphs = [Data(**dict(zip(names, arguments(kind), strict=True))) for _ in range(2)]
    for graph in graphs:
        graph.edge_attr = torch.randn(30, 3)
    module = wrap(build(kind), edge_dim=3).eval()
    if kind == "point":
        module.conv.add_self_loops = False
    assert_equivariant(module, graphs, trials=2)
    assert_batch_independent(module, graphs)


def test_ids_are_not_read_as_numbers():
    module, (ids, *edges) = WithPairs(build("rgcn-ids")), arguments("rgcn-ids")
    module(ids, *edges)
    same(correction(trained(module), ids, *edges), correction(module, None, *edges))
    embedding = torch.nn.Embedding(9, 8)
    atoms = beside(module, Custom(lambda x: embedding(x).sum(1)))
    same(correction(atoms, ids.view(9, 1), edges[0]), correction(module, None, *edges))


def test_only_one_real_number_for_each_edge_is_a_weight():
    module, (x, edge_index, weight) = WithPairs(Custom()), arguments("gcn")
    module(x, edge_index)
    unweighted, weighted = trained(module)(x, edge_index), module(x, edge_index, weight)
    assert_differs(weighted, unweighted)
    same(module(x, adj_t=edge_index, edge_weight=weight[:, None]), weighted)
    for other in weight.expand(2, 30), torch.rand(30, 2), torch.tensor(0.5), 0.5, weight[:9]:
        same(module(x, edge_index, other), unweighted)
    # With as many edges as nodes, these integers would pass for a batch vector.
    same(*(module(x, edge_index[:, :9], torch.zeros(9, dtype=t)) for t in (torch.long, x.dtype)))


def test_the_values_of_a_matrix_are_no_weights_for_a_convolution_that_takes_none():
    module, (x, edge_index, edge_attr) = (
        wrap(nn.TransformerConv(4, 8, edge_dim=1), edge_dim=1),
        arguments("gat"),
    )
    values = edge_attr[:, :1]
    matrix = adjacency(edge_index, values, layout=torch.sparse_coo)
    same(correction(module, x, matrix), correction(module, x, edge_index, values))
    module = wrap(nn.SAGEConv(4, 8))
    same(
        correction(module, x, adjacency(edge_index, values[:, 0])),
        correction(module, x, edge_index),
    )


@pytest.mark.parametrize("num_nodes", [0, 1])
def test_the_smallest_graphs(num_nodes):
    out = wrap(nn.SAGEConv(4, 8))(torch.randn(num_nodes, 4), torch.empty(2, 0, dtype=torch.long))
    assert out.shape == (num_nodes, 8) and out.isfinite().all()


@pytest.mark.parametrize(
    ("conv", "reason"),
    [
        (lambda: nn.GCNConv, "expected a module"),
        (lambda: nn.HypergraphConv(4, 8), "hyperedge_index.*joins two nodes"),
        (lambda: nn.SignedConv(4, 8, True), "one list of edges"),
        (lambda: nn.HeteroConv({}), "wrap the convolution of each relation"),
    ],
)
def test_what_has_no_list_of_edges_is_refused_at_once(conv, reason):
    with pytest.raises(TypeError, match=reason):
        WithPairs(conv())


@pytest.mark.parametrize(
    "function", [torch.Tensor.long, torch.sum, lambda x: {"x": x}, lambda x: x.mean(0, True)]
)
def test_what_returns_no_features_of_nodes_is_refused(function):
    with pytest.raises((TypeError, ValueError), match=r"Custom returns .* for each node"):
        WithPairs(Custom(function))(*arguments("appnp"))
