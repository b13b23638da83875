"""Objects that a release pickled, such as those in a cached data set, still open whole."""

import pickle

import pickled_subclasses
import pytest
import torch
from helpers import call, forget_batches
from local_twins import within
from pickled_objects import FOLDER, HUB_DEGREE, PROGRAMS
from saved_weights import construct, output
from torch.testing import assert_close
from torch_geometric import seed_everything
from torch_geometric.utils import degree
from traced import needs_compiler, quiet

from pyg_univgnn import GraphTensor
from pyg_univgnn._ops import support as support_op
from pyg_univgnn.loader import BudgetBatchSampler
from pyg_univgnn.nn import EquivariantLinear
from pyg_univgnn.transforms import HideLinks, Prepare


def load(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=False)


@pytest.fixture
def pickled():
    return load("0.4.0")


def test_graph_tensors(pickled):
    x, edge_index = torch.tensor([1.0, 2, 3]), torch.tensor([[0], [2]])
    built = {
        "graphs": GraphTensor.from_list(list(torch.arange(5.0).view(5, 1)), [0, 1, 0, 2, 0]),
        "pairs": GraphTensor.from_pyg(x, edge_index, None, torch.tensor([3, 1, 3]), 5),
    }
    for name, new in built.items():
        old, layer = pickled[name], EquivariantLinear(-1, 2, in_order=new.order, out_order=0)
        assert_close(*([t.sizes, t.to_list(), t.to_padded(), layer(t).values] for t in (old, new)))


@pytest.mark.parametrize("version", ["0.4.0", "0.9.0"])
def test_a_sampler(version):
    samplers = load(version)["sampler"], BudgetBatchSampler(list(range(12)), 100, shuffle=True)
    old, new = ([list(sampler) for _ in range(2)] for sampler in samplers)
    assert old == new


RELEASES = ["0.4.0", "0.9.0"]


@pytest.mark.parametrize("version", RELEASES)
def test_modules_give_the_output_that_they_gave(version):
    saved = load(f"modules-{version}")
    for case in saved["cases"]:
        module = case["module"]
        for each in (module, pickle.loads(pickle.dumps(module))):
            assert_close(output(each, saved["inputs"]), case["output"], rtol=1e-10, atol=1e-10)
        assert repr(module).startswith(type(module).__name__)
        module.reset_parameters()


def constructor_calls(version):
    """Returns the class and the arguments of each module that this release pickled."""
    if version != "0.4.0":
        return [case | {"module": case["class"]} for case in load(f"modules-{version}")["cases"]]
    # This file holds no arguments. Its modules are those of the saved weights, but for one.
    cases = torch.load(FOLDER.with_name("saved") / "0.4.0.pt", weights_only=True)["cases"]
    del cases[7]
    options = {"order": 3, "edge_dim": 2, "act": torch.nn.ReLU(inplace=True)}
    return [*cases, {"module": "UniversalConv", "args": (3, 2, 2), "options": options}]


@pytest.mark.parametrize("version", RELEASES)
def test_modules_cost_what_new_ones_cost(version):
    cases = load(f"modules-{version}")["cases"]
    for case, arguments in zip(cases, constructor_calls(version), strict=True):
        old, new = case["module"], construct(arguments).double()
        if arguments["module"].startswith("Kronecker"):  # Old weights bring their parts with them.
            new.load_state_dict(case.get("state_dict") or old.state_dict())
        is_local = arguments["module"] == "KroneckerConv" or arguments["options"].get("hops")
        graphs = ([5, 3], torch.tensor([[0], [1]])) if is_local else ([5, 3],)
        assert old.estimate_cost(*graphs) == new.estimate_cost(*graphs)


def test_state_dicts_give_their_output_on_a_graph_with_a_hub():
    saved = load("modules-0.9.0")
    assert degree(saved["inputs"]["edge_index"][0]).max() >= HUB_DEGREE
    for case in saved["cases"]:
        module = construct(case | {"module": case["class"]}).double()
        module.load_state_dict(case["state_dict"])
        assert_close(output(module, saved["inputs"]), case["output"], rtol=1e-10, atol=1e-10)


def test_state_dicts_have_no_cap_even_if_filtered_and_a_stated_one_is_refused():
    saved = load("modules-0.9.0")
    case = next(case for case in saved["cases"] if case["options"].get("norm") == "layer")
    weights = {key: value for key, value in case["state_dict"].items() if key != "_extra_state"}
    case |= {"module": case["class"]}
    module = construct(case).double()
    module.load_state_dict(weights)
    assert_close(output(module, saved["inputs"]), case["output"], rtol=1e-10, atol=1e-10)
    module.max_degree = 16
    assert not output(module, saved["inputs"]).allclose(case["output"])

    capped = construct(case | {"options": case["options"] | {"max_degree": 16}})
    with pytest.raises(RuntimeError, match="saved with max_degree=None"):
        capped.load_state_dict(case["state_dict"])
    capped.load_state_dict(weights)
    assert capped.max_degree == 16


def test_prepared_tables_serve_a_cap_only_if_it_makes_no_hub(monkeypatch):
    small, large = load("prepared-graph-0.9.0"), load("0.9.0")["prepared"]
    searches, search = [], support_op.search
    forget_batches(monkeypatch)
    monkeypatch.setattr(support_op, "search", lambda *a: searches.append(a[4]) or search(*a))
    for data, cap in (small, 16), (large, None), (large, 100), (large, 16):
        x = GraphTensor.from_pyg(data.x, data.edge_index, hops=2, max_degree=cap)
        assert x.support()[0].equal(within(data, 2, cap)[..., 0].nonzero().T)
    assert searches == [16]


@pytest.mark.parametrize(("version", "count"), [("0.4.0", 8), ("0.9.0", 36)])
def test_lazy_modules_take_their_widths_from_weights_or_from_a_call(version, count):
    saved, again = load(f"modules-{version}"), load(f"modules-{version}")
    cases = [pair for pair in zip(saved["cases"], again["cases"], strict=True) if "lazy" in pair[0]]
    assert len(cases) == count
    for case, other in cases:
        # Torch pickles a lazy weight without its dtype.
        case["lazy"].double().load_state_dict(case["module"].state_dict())
        assert_close(output(case["lazy"], saved["inputs"]), case["output"])
        output(other["lazy"].double(), saved["inputs"])
        other["lazy"].load_state_dict(case["module"].state_dict())


def test_a_file_opens_on_the_meta_device():
    assert torch.load(FOLDER / "0.4.0.pt", "meta", weights_only=False)["pairs"].values.shape == (
        5,
        2,
    )


def test_subclasses_whose_own_layers_have_the_names_of_todays_parts():
    saved = load("subclasses-0.9.0")
    assert len(saved["cases"]) == len(pickled_subclasses.CASES)
    for model, weights, expected in saved["cases"]:
        assert_close(model(**saved["inputs"]), expected)
        assert_close(list(model.parameters()), weights)  # An optimiser's state has their order.


def test_a_prepared_batch():
    data, saved = load("0.9.0")["prepared"], load("modules-0.9.0")
    for case in saved["cases"]:
        if case["class"] == "KroneckerConv" or case["options"].get("level") == "graph":
            assert_close(call(case["module"], data), case["output"], rtol=1e-10, atol=1e-10)


def test_dense_and_local_tensors_and_transforms():
    saved, inputs = load("0.9.0"), load("modules-0.9.0")["inputs"]
    for name, hops in ("dense", None), ("local", 2):
        assert_close(saved[name].to_list(), GraphTensor.from_pyg(**inputs, hops=hops).to_list())
    assert_close((saved["local"] @ saved["local"]).to_list(), saved["local_squared"])
    results = []
    for prepare, hide in saved["transforms"], (Prepare(hops=2), HideLinks(0.5, negatives=1)):
        seed_everything(0)
        data = prepare(hide(saved["prepared"][2]))
        results.append([data.edge_index, data.edge_label_index, data.edge_label])
    assert_close(*results)


@needs_compiler
@quiet
@pytest.mark.parametrize("name", [*PROGRAMS, "no-batch"])
def test_exported_programs(name):
    inputs, expected = load("programs-0.9.0/outputs")[name]
    program = torch.export.load(FOLDER / f"programs-0.9.0/{name}.pt2").module()
    assert_close(program(**inputs), expected, rtol=1e-10, atol=1e-10)
