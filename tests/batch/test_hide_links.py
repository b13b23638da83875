"""No supervised link stays in the graph, and nothing else leaves it."""

import random

import networkx as nx
import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.transforms import RandomLinkSplit
from torch_geometric.utils import from_networkx

from pyg_univgnn.transforms import HideLinks


def pairs(index):
    return set(map(tuple, index.T.tolist()))


def graph(directed=False):
    return from_networkx(nx.gnm_random_graph(30, 100, seed=0, directed=directed))


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("split", [False, True])
def test_hides_the_kept_links_and_no_others(split, directed):
    data = graph(directed)
    if split:
        data = RandomLinkSplit(0.1, 0.1, not directed, add_negative_train_samples=False)(data)[0]
    data.edge_attr = data.edge_index.T.clone()
    before, hide = data.clone(), HideLinks(0.25, negatives=2, directed=directed)
    out, count = hide(data), 20 if split else 25
    links, others = (out.edge_label_index[:, out.edge_label == label] for label in (1, 0))
    assert (links.size(1), others.size(1)) == (count, 2 * count)
    assert pairs(links) <= pairs(data.edge_index)
    assert not pairs(others) & pairs(data.edge_index)
    hidden = pairs(links) | (set() if directed else pairs(links.flip(0)))
    assert pairs(out.edge_index) == pairs(data.edge_index) - hidden
    assert out.edge_attr.equal(out.edge_index.T)
    assert not hide(data).edge_label_index.equal(out.edge_label_index)
    assert data.to_dict().keys() == before.to_dict().keys()
    assert data.edge_index.equal(before.edge_index)


def test_labels_as_many_as_the_edges_and_parallel_edges():
    edges, links = (
        torch.tensor([[0, 1, 0, 2], [1, 0, 1, 3]]),
        torch.tensor([[1, 0, 0, 0], [0, 2, 3, 0]]),
    )
    data = Data(torch.ones(4, 1), edges, edge_label_index=links, edge_label=torch.arange(4))
    out = HideLinks()(data)
    assert out.edge_index.tolist() == [[2], [3]]
    assert out.edge_label_index.equal(links)
    assert out.edge_label.tolist() == [0, 1, 2, 3]


def test_the_order_of_a_pair_tells_nothing_unless_the_graph_is_directed():
    links = HideLinks(0.9)(graph()).edge_label_index
    assert 0.3 < (links[0] < links[1]).float().mean() < 0.7
    out = HideLinks(0.9)(graph(directed=True))
    assert pairs(out.edge_label_index) <= pairs(graph(directed=True).edge_index)
    assert not pairs(out.edge_label_index.flip(0)) & pairs(out.edge_index)


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize(
    "form",
    [EdgeIndex, torch.Tensor.int, lambda edges: torch.cat([edges, edges[:, :1]], dim=1)],
    ids=["EdgeIndex", "int32", "repeat"],
)
def test_other_forms_of_the_edges_give_the_same_step(form, split, directed):
    data, outs = graph(), []
    if split:
        data.edge_label_index = data.edge_index[:, data.edge_index[0] < data.edge_index[1]]
    for edges in (data.edge_index, form(data.edge_index)):
        random.seed(0)
        torch.manual_seed(0)
        hide = HideLinks(0.5, negatives=1, directed=directed)
        outs.append(hide(data.clone().update({"edge_index": edges})))
    assert outs[1].edge_label_index.equal(outs[0].edge_label_index)
    assert pairs(outs[1].edge_index) == pairs(outs[0].edge_index)


@pytest.mark.parametrize("count", [5, 20])
def test_labels_must_fit_the_links(count):
    data = graph()
    data.edge_label_index, data.edge_label = data.edge_index[:, :10], torch.ones(count)
    with pytest.raises(ValueError, match=r"edge_label has shape .* each of the 10 columns"):
        HideLinks(0.5)(data)


def test_negatives_of_a_dense_graph_and_beside_a_splits_own():
    data = from_networkx(nx.gnm_random_graph(40, 300, seed=0))
    assert HideLinks(0.2, negatives=1)(data).edge_label.tolist() == [1] * 60 + [0] * 60
    train = RandomLinkSplit(0.1, 0.1, True)(graph())[0]
    assert HideLinks(negatives=1)(train).edge_label.tolist() == [1] * 80 + [0] * 160
    with pytest.warns(UserWarning, match="so dense"):
        HideLinks(0.5, negatives=1)(from_networkx(nx.complete_graph(6)))


@pytest.mark.parametrize(
    "key", ["edge_label", "pos_edge_label_index", "src_index", "adj_t", "edge_label_time"]
)
def test_what_it_cannot_keep_in_step_is_refused(key):
    with pytest.raises(ValueError, match=f"data has {key},"):
        HideLinks(0.5)(graph().update({key: torch.zeros(200)}))


def test_errors():
    for options in ({"share": 0}, {"share": 1.5}, {"negatives": -1}):
        with pytest.raises(ValueError, match=next(iter(options))):
            HideLinks(**options)
    with pytest.raises(ValueError, match="all its edges would be hidden"):
        HideLinks()(graph())
    with pytest.raises(ValueError, match="two of its graphs"):
        HideLinks(0.1, negatives=1)(Batch.from_data_list([graph(), graph()]))
    with pytest.raises(TypeError, match="one type of edge"):
        HideLinks()(HeteroData())
