"""An untrained ``KroneckerConv`` is a ``GCNConv``, and a trained one is that with the branch."""

import pytest
import torch
from helpers import assert_same_values_and_gradients, awake, random_graph
from torch.testing import assert_close
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.nn import GCNConv, HeteroConv
from torch_geometric.utils import get_embeddings, remove_self_loops

from pyg_univgnn.nn import KroneckerConv, WithPairs

every_option = pytest.mark.parametrize(
    "options",
    [
        {},
        {"improved": True},
        {"cached": True},
        {"add_self_loops": False},
        {"normalize": False},
        {"bias": False},
        {"flow": "target_to_source"},
        {"aggr": "mean"},
        {"aggr": "max"},
        {"aggr": "softmax", "aggr_kwargs": {"learn": True}},
    ],
    ids=str,
)


def graph(weighted=True):
    """Directed, with parallel edges, isolated last nodes, and loops: repeated if not weighted."""
    edges = remove_self_loops(torch.randint(8, (2, 20)))[0]
    loops = torch.tensor([0, 3] if weighted else [0, 3, 3]).expand(2, -1)
    edges = torch.cat([edges, edges[:, :2], loops], dim=1)
    weight = 2 * torch.rand(edges.size(1), dtype=torch.float64) if weighted else None
    return torch.randn(10, 3, dtype=torch.float64), edges, weight


@every_option
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("in_channels", [3, -1])
def test_it_starts_as_gcn_conv_from_the_same_seed(in_channels, weighted, options):
    (x, edges, weight), convs, outputs, states = graph(weighted), [], [], []
    leaves = [x.requires_grad_()]
    leaves += [weight.requires_grad_()] if weighted and "cached" not in options else []
    for kind in KroneckerConv, GCNConv:
        torch.manual_seed(1)
        convs.append(kind(in_channels, 4, **options).double())
        outputs.append([convs[-1](x, edges, weight), convs[-1](x, edges.flip(0), weight)])
        states.append(torch.get_rng_state())
    assert_close(*states)
    assert_close(convs[0].conv.state_dict(), convs[1].state_dict())
    assert_same_values_and_gradients(*outputs, leaves)


@every_option
def test_trained_it_is_a_wrapped_gcn_conv(options):
    conv, wrapped = KroneckerConv(3, 4, **options), WithPairs(GCNConv(3, 4, **options))
    if conv.conv.bias is not None:
        torch.nn.init.normal_(conv.conv.bias)
    wrapped.load_state_dict(dict(awake(conv).named_parameters()))
    given = graph()
    assert not conv.double()(*given).allclose(conv.conv(*given))
    assert_close(conv(*given), wrapped.double()(*given))


def test_the_cache_lasts_until_a_reset():
    conv, (x, edges, _) = KroneckerConv(3, 4).double(), graph()
    conv.cached = True
    with torch.inference_mode():
        first = conv(x, edges)
    assert_close(out := conv(x, edges.flip(0)), first)
    out.sum().backward()
    conv.reset_parameters()
    assert_close(conv(x, edges.flip(0)), conv.conv(x, edges.flip(0)))


@every_option
@pytest.mark.parametrize("weighted", [False, True])
def test_an_explainers_mask_of_ones_changes_nothing_and_leaves_nothing(weighted, options):
    conv, given = awake(KroneckerConv(3, 4, **options)).double(), graph(weighted)
    for _ in range(2):  # Before anything is cached, and after.
        set_masks(conv, torch.zeros(given[1].size(1)), given[1], apply_sigmoid=False)
        without_edges = conv(*given)
        set_masks(conv, torch.ones(given[1].size(1)), given[1], apply_sigmoid=False)
        masked = conv(*given)
        clear_masks(conv)
        assert_close(masked, conv(*given))
        assert not masked.allclose(without_edges)


def test_explainers_see_its_flow():
    conv = KroneckerConv(2, 1, flow="target_to_source")
    assert conv.flow == "target_to_source"


def test_an_axis_of_nodes_that_it_would_not_follow_is_refused():
    with pytest.raises(ValueError, match="node_dim is 1"):
        KroneckerConv(2, 1, node_dim=1)


def test_it_is_one_layer_for_pygs_embeddings():
    conv, given = awake(KroneckerConv(3, 4)).double(), graph()
    assert_close(get_embeddings(conv, *given), [conv(*given)])


@pytest.mark.parametrize("add_self_loops", [False, True])
@pytest.mark.parametrize("weight", [-3.0, -1.0, -0.5, 0.0])
def test_negative_and_zero_degrees_stay_finite(weight, add_self_loops):
    conv, data = awake(KroneckerConv(3, 4, add_self_loops=add_self_loops)), random_graph(9)
    weights = torch.full((data.num_edges,), weight, requires_grad=True)
    out = conv(data.x, data.edge_index, weights)
    gradients = torch.autograd.grad(out.sum(), [weights, *conv.parameters()])
    assert all(each.isfinite().all() for each in (out, *gradients))


@pytest.mark.parametrize(
    ("name", "value"),
    [("improved", True), ("add_self_loops", False), ("normalize", False), ("act", torch.nn.Tanh())],
)
def test_an_option_may_be_set_by_hand(name, value):
    built, changed = awake(KroneckerConv(3, 4, **{name: value})).double(), KroneckerConv(3, 4)
    changed.double().load_state_dict(dict(built.named_parameters()))
    setattr(changed, name, value)
    given = graph()
    assert_close(changed(*given), built(*given))


@pytest.mark.filterwarnings("ignore:There exist node types")
def test_pygs_heterogeneous_containers_do_not_refuse_its_loops():
    relation, x = ("user", "rates", "item"), {"user": torch.randn(3, 2), "item": torch.randn(4, 5)}
    conv, edges = awake(KroneckerConv((2, 5), 7)), torch.tensor([[0, 2, 2], [1, 1, 3]])
    out = HeteroConv({relation: conv})(x, {relation: edges})
    assert_close(out, {"item": conv((x["user"], x["item"]), edges)})


def test_a_lazy_layer_loads_all_but_the_maps_of_x():
    weights, lazy = awake(KroneckerConv(5, 4)).state_dict(), KroneckerConv(-1, 4).double()
    del weights["conv.lin.weight"], weights["pairs.lin_nodes.weight"]
    lazy.load_state_dict(weights, strict=False)
    lazy(*graph())
    assert lazy.in_channels == 3
    assert_close(lazy.pairs.lin_out.weight.float(), weights["pairs.lin_out.weight"])
