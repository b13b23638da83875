"""What PyG's own tests ask of ``GCNConv``, ``GINConv``, ``GINEConv`` and ``GraphConv``.

Each case is one behaviour of one layer, whose branch is not zero. ``KroneckerConv`` is held to
those of ``GCNConv``. The cases with a ``SparseTensor`` run in ``make test-sampling``.
"""

from copy import deepcopy
from io import BytesIO

import pytest
import torch
from torch.nn import Linear
from torch_geometric import EdgeIndex
from torch_geometric.nn import MLP, GCNConv, GINConv, GINEConv, GraphConv
from torch_geometric.typing import WITH_TORCH_SPARSE, SparseTensor
from wrapped import SPARSE_WARNINGS, adjacency, assert_differs, same, some_edges, trained, wrap

from pyg_univgnn.nn import KroneckerConv

pytestmark = pytest.mark.filterwarnings(SPARSE_WARNINGS)

LAYERS = {
    "gcn": lambda **options: wrap(GCNConv(6, 8, **options)),
    "kronecker": lambda **options: trained(KroneckerConv(6, 8, **options)),
    "gin": lambda: wrap(GINConv(MLP([6, 8, 8], norm=None), train_eps=True)),
    "gine": lambda: wrap(GINEConv(MLP([6, 8, 8], norm=None), train_eps=True), edge_dim=6),
    "graph": lambda: wrap(GraphConv(6, 8)),
}
GCN = ["gcn", "kronecker"]
CALLS = [*GCN, "gin", "gine", "graph", "gcn-weighted", "kronecker-weighted", "graph-weighted"]
SIZED = [kind for kind in CALLS if kind.partition("-")[0] not in GCN]
FORMS = "coo", "csr", "csc", "EdgeIndex", "SparseTensor"


def in_each_form(kinds, forms=FORMS):
    """The bare layers read no features of edges from a compressed matrix, and normalise no CSC."""
    beyond_pyg = {("gine", "csr"), ("gine", "csc"), ("gcn", "csc"), ("gcn-weighted", "csc")}
    absent = pytest.mark.skipif(not WITH_TORCH_SPARSE, reason="needs torch-sparse")
    cases = [
        pytest.param(kind, form, marks=[absent] * (form == "SparseTensor"))
        for kind in kinds
        for form in forms
        if (kind, form) not in beyond_pyg
    ]
    return pytest.mark.parametrize(("kind", "form"), cases)


class Case:
    """A layer, and a graph with the values on its edges that the layer takes."""

    def __init__(self, kind, targets=9, **options):
        self.layer = LAYERS[kind.partition("-")[0]](**options)
        self.x, self.size = torch.randn(9, 6), (9, targets)
        self.edge_index = some_edges(9, targets)
        self.values = [torch.rand(30)] if kind.endswith("weighted") else []
        self.values = [torch.randn(30, 6)] if kind == "gine" else self.values

    def __call__(self, *args, x=None, **kwargs):
        return self.layer(
            self.x if x is None else x, self.edge_index, *self.values, *args, **kwargs
        )

    def edges_as(self, form):
        """The arguments after ``x``, with the edges in another form."""
        if form == "EdgeIndex":
            return EdgeIndex(self.edge_index, sparse_size=self.size, sort_order="col"), *self.values
        values = self.values[0] if self.values else None
        if form == "SparseTensor":
            return (SparseTensor.from_edge_index(self.edge_index, values, self.size).t(),)
        return (adjacency(self.edge_index, values, self.size, getattr(torch, f"sparse_{form}")),)


@pytest.mark.parametrize("kind", LAYERS)
def test_it_prints_as_it_was_built(kind):
    layer = LAYERS[kind]()
    inside = "6, 8" if kind == "kronecker" else str(layer.conv) + ", edge_dim=6" * (kind == "gine")
    assert str(layer) == f"{type(layer).__name__}({inside})"


@pytest.mark.parametrize("kind", CALLS)
def test_it_returns_a_row_for_each_node(kind):
    case = Case(kind)
    assert case().shape == (9, 8)
    assert_differs(case(), case.layer.conv(case.x, case.edge_index, *case.values))


@in_each_form(CALLS)
def test_each_form_of_the_edges_gives_the_same(kind, form):
    case = Case(kind)
    same(case.layer(case.x, *case.edges_as(form)), case())


@pytest.mark.parametrize("kind", SIZED)
def test_a_size_changes_nothing(kind):
    case = Case(kind)
    same(case(size=(9, 9)), case())


@pytest.mark.parametrize("kind", SIZED)
def test_a_bipartite_graph_gives_a_row_for_each_target(kind):
    case = Case(kind, targets=5)
    sides = case.x, torch.randn(5, 6)
    out, places = case(x=sides), [None] * (kind == "graph")
    assert_differs(out, case.layer.conv(sides, case.edge_index, *case.values))
    assert out.shape == (5, 8)
    same(case(x=sides, size=(9, 5)), out)
    same(case(*places, (9, 5), x=sides), out)


@pytest.mark.parametrize("kind", SIZED)
def test_targets_need_no_features(kind):
    case = Case(kind, targets=5)
    out = case(x=(case.x, None), size=(9, 5))
    assert_differs(out, case.layer.conv((case.x, None), case.edge_index, *case.values, size=(9, 5)))
    assert out.shape == (5, 8)


@pytest.mark.parametrize("has_features", [True, False])
@in_each_form(SIZED)
def test_each_form_of_bipartite_edges_gives_the_same(kind, form, has_features):
    case = Case(kind, targets=5)
    sides = case.x, torch.randn(5, 6) if has_features else None
    same(case.layer(sides, *case.edges_as(form)), case(x=sides, size=(9, 5)))


def test_the_sides_may_differ_in_width():
    layer, case = wrap(GraphConv((6, 3), 8)), Case("graph", targets=5)
    assert str(layer) == "WithPairs(GraphConv((6, 3), 8))"
    for sides in (case.x, torch.randn(5, 3)), (case.x, None):
        arguments = sides, case.edge_index, None, (9, 5)
        assert_differs(layer(*arguments), layer.conv(*arguments))


@pytest.mark.parametrize("kind", LAYERS)
def test_a_static_graph_takes_several_signals(kind):
    case, signals = Case(kind), torch.randn(3, 9, 6)
    same(case(x=signals), torch.stack([case(x=x) for x in signals]))


@pytest.mark.parametrize(
    "network", [lambda: MLP([6, 8, 8]), lambda: Linear(6, 8)], ids=["mlp", "lin"]
)
def test_edge_features_may_have_another_width(network):
    layer, case = wrap(GINEConv(network(), edge_dim=2), edge_dim=2), Case("gin")
    arguments = case.x, case.edge_index, torch.randn(30, 2)
    assert_differs(layer(*arguments), layer.conv(*arguments))


def test_a_subclass_passes_its_own_messages():
    class Doubled(GraphConv):
        def message(self, x_j, edge_weight):
            return 2 * edge_weight[:, None] * x_j

    case = Case("graph-weighted")
    before, conv = case(), case.layer.conv
    case.layer.conv = Doubled(6, 8)
    case.layer.conv.load_state_dict(conv.state_dict())
    with torch.no_grad():
        case.layer.lin_rel.weight /= 2
    same(case(), before)


@in_each_form(GCN, [None, "csr", "SparseTensor"])
def test_the_normalisation_can_be_cached(kind, form):
    case = Case(kind)
    edges, expected = case.edges_as(form) if form else [case.edge_index], case()
    case.layer.cached = True
    for _ in range(2):
        same(case.layer(case.x, *edges), expected)
    is_matrix = form == "SparseTensor" and kind == "gcn"
    assert getattr(case.layer, "_cached_adj_t" if is_matrix else "_cached_edge_index") is not None
    case.layer._cached_edge_index = case.layer._cached_adj_t = None
    case.edge_index = some_edges()
    after, case.layer.cached, case.layer._cached_edge_index = case(), False, None
    same(after, case())


@pytest.mark.parametrize("kind", GCN)
def test_layers_can_be_decomposed(kind):
    case = Case(kind)
    decomposed, widths = deepcopy(case.layer), []
    decomposed.decomposed_layers = 2
    decomposed.conv.register_message_forward_hook(lambda *seen: widths.append(seen[2].size(1)))
    same(decomposed(case.x, case.edge_index), case())
    assert widths == [4, 4]


@pytest.mark.parametrize("kind", GCN)
def test_features_may_be_sparse(kind):
    case = Case(kind)
    x = case.x.relu()
    same(case(x=x.to_sparse()), case(x=x))


@pytest.mark.parametrize("kind", GCN)
def test_the_other_flow_reverses_the_edges(kind):
    case, against = Case(kind), Case(kind, flow="target_to_source").layer
    against.load_state_dict(case.layer.state_dict())
    same(against(case.x, case.edge_index.flip(0)), case())


@pytest.mark.parametrize("kind", GCN)
def test_self_loops_need_the_normalisation(kind):
    with pytest.raises(ValueError, match="self-loops"):
        Case(kind, normalize=False, add_self_loops=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "targets", "has_features"),
    [("graph", 9, True), ("graph-weighted", 5, True), ("graph", 5, False)],
)
def test_it_compiles(kind, targets, has_features):
    case = Case(kind, targets)
    x = case.x if targets == 9 else (case.x, torch.randn(5, 6) if has_features else None)
    expected = case(x=x, size=case.size)
    torch.compiler.reset()
    case.layer = torch.compile(case.layer, backend="eager", fullgraph=torch.__version__ >= "2.13")
    same(case(x=x, size=case.size), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("kind", LAYERS)
def test_torchscript_is_refused_with_the_reason(kind):
    with pytest.raises(TypeError, match=r"operators run in Python.*torch\.export"):
        torch.jit.script(LAYERS[kind]())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["gin", "kronecker"])
def test_onnx_is_refused_with_the_reason(kind):
    case = Case(kind)
    options = {"dynamo": False} if torch.__version__ >= "2.5" else {}
    with pytest.raises(RuntimeError, match="ONNX, which has no operators"):
        torch.onnx.export(case.layer, (case.x, case.edge_index), BytesIO(), **options)
