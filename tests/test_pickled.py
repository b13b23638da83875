"""Objects that a release pickled, such as those in a cached data set, still open whole."""

import pickle
from pathlib import Path

import pytest
import torch
from saved_weights import output
from torch.testing import assert_close

from pyg_univgnn import GraphTensor
from pyg_univgnn.loader import BudgetBatchSampler
from pyg_univgnn.nn import EquivariantLinear


def load(name):
    return torch.load(Path(__file__).parent / f"pickled/{name}.pt", weights_only=False)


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


def test_a_sampler(pickled):
    samplers = pickled["sampler"], BudgetBatchSampler(list(range(12)), 100, shuffle=True)
    old, new = ([list(sampler) for _ in range(2)] for sampler in samplers)
    assert old == new


RELEASES = ["0.1.0", "0.2.0", "0.3.0", "0.4.0"]


@pytest.mark.parametrize("version", RELEASES)
def test_modules_give_the_output_that_they_gave(version):
    saved = load(f"modules-{version}")
    for case in saved["cases"]:
        module = case["module"]
        for each in (module, pickle.loads(pickle.dumps(module))):
            assert_close(output(each, saved["inputs"]), case["output"], rtol=1e-10, atol=1e-10)
        assert repr(module).startswith(type(module).__name__)
        assert module.estimate_cost([5, 3]).work > 0
        module.reset_parameters()


def test_lazy_modules_take_their_widths_from_weights_or_from_a_call():
    saved, again = load("modules-0.4.0"), load("modules-0.4.0")
    cases = [pair for pair in zip(saved["cases"], again["cases"], strict=True) if "lazy" in pair[0]]
    assert len(cases) == 8
    for case, other in cases:
        # Torch pickles a lazy weight without its dtype.
        case["lazy"].double().load_state_dict(case["module"].state_dict())
        assert_close(output(case["lazy"], saved["inputs"]), case["output"])
        output(other["lazy"].double(), saved["inputs"])
        other["lazy"].load_state_dict(case["module"].state_dict())


def test_a_file_opens_on_the_meta_device():
    path = Path(__file__).parent / "pickled/0.4.0.pt"
    assert torch.load(path, "meta", weights_only=False)["pairs"].values.shape == (5, 2)
