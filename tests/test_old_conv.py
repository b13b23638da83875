"""A ``KroneckerConv`` with the weights of version 0.9 is that version's layer in all it does."""

import pickle
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from helpers import apply
from torch.nn import Linear, ModuleDict, PReLU
from torch.testing import assert_close

from pyg_univgnn.nn import KroneckerConv


class Scaled(KroneckerConv):
    """A user's subclass, that reads an old part, and gives its own the name of a new one."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.scale, self.conv = torch.nn.Parameter(torch.ones(())), Linear(1, 1)

    def forward(self, *args, **options):
        return self.scale * super().forward(*args, **options) + 0 * self.lin_hops.weight.sum()


@pytest.fixture(scope="module")
def saved():
    return torch.load(Path(__file__).parent / "pickled/modules-0.9.0.pt", weights_only=False)


@pytest.fixture(params=range(3))
def case(request, saved):
    case = [case for case in saved["cases"] if case["class"] == "KroneckerConv"][request.param]
    return deepcopy(case) | {"inputs": saved["inputs"]}


def new(case, kind=KroneckerConv, in_channels=3, **options):
    return kind(in_channels, case["args"][1], **case["options"] | options).double()


def loaded(case, *args, **options):
    (conv := new(case, *args, **options)).load_state_dict(case["state_dict"])
    return conv


def assert_old_output(conv, case):
    assert_close(apply(conv, **case["inputs"]), case["output"], rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(("in_channels", "edge_dim"), [(3, 2), (-1, -1)])
def test_inside_a_model_beside_a_new_layer(case, in_channels, edge_dim):
    def model():
        return ModuleDict(
            {"a": new(case, in_channels=in_channels, edge_dim=edge_dim), "ab": new(case)}
        )

    weights = {f"a.{name}": weight for name, weight in case["state_dict"].items()}
    (first := model()).load_state_dict(weights | new(case).state_dict(prefix="ab."))
    (second := model()).load_state_dict(first.state_dict())
    for each in first, second:
        assert_old_output(each.a, case)
        assert (each.a.in_channels, each.a.edge_dim) == (3, 2) and hasattr(each.ab, "pairs")


@pytest.mark.parametrize("source", ["weights", "pickle"])
def test_it_can_be_saved_and_copied_again(case, source):
    conv = loaded(case) if source == "weights" else case["module"]
    copies = [deepcopy(conv), pickle.loads(pickle.dumps(conv))]
    for weights in conv.state_dict(), dict(conv.named_parameters()):
        copies.append(loaded(case | {"state_dict": weights}))
    for copy in copies:
        assert_old_output(copy, case)
        assert isinstance(copy, KroneckerConv) and repr(copy) == repr(conv)
        assert [name for name, _ in copy.named_parameters()] == list(case["state_dict"])
    assert repr(conv).startswith("KroneckerConv(3, ") and "max_degree=None" in repr(conv)


def test_saved_again_it_keeps_its_options(case):
    conv = loaded(case, act="sigmoid")
    conv.max_degree = 3
    case |= {"state_dict": conv.state_dict(), "output": apply(conv, **case["inputs"])}
    case["options"].pop("act", None)
    for options in {}, {"act": "sigmoid", "max_degree": 3}:
        assert_old_output(loaded(case, **options), case)
    with pytest.raises(RuntimeError, match="saved with act=Sigmoid"):
        loaded(case, act="relu")


@pytest.mark.parametrize(
    "option",
    [
        *({"max_degree": 16}, {"improved": True}, {"normalize": False}, {"add_self_loops": False}),
        *({"bias": False}, {"flow": "target_to_source"}, {"aggr": "mean"}),
    ],
    ids=str,
)
@pytest.mark.parametrize("case", [0], indirect=True)
def test_an_option_that_it_would_ignore_is_refused(case, option):
    with pytest.raises(RuntimeError, match=f"had no option {next(iter(option))}"):
        loaded(case, **option)


def groups_of(model, is_split):
    weights = list(model.parameters())
    kinds = [[w for w in weights if (w.dim() > 1) == is_matrix] for is_matrix in (False, True)]
    return [{"params": kinds[0], "lr": 0.1}, {"params": kinds[1]}] if is_split else weights


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("case", [1], indirect=True)
def test_training_resumes_with_an_optimiser_that_was_built_first(case, is_split):
    def start(conv):
        model = ModuleDict({"before": PReLU(), "conv": conv, "after": Linear(4, 1)}).double()
        return model, torch.optim.Adam(groups_of(model, is_split), lr=0.01)

    def step(model, optimizer):
        optimizer.zero_grad()
        inputs = case["inputs"] | {"x": model.before(case["inputs"]["x"])}
        model.after(apply(model.conv, **inputs)).square().mean().backward()
        optimizer.step()

    old, resumed = start(case["module"]), start(new(case))
    step(*old)
    resumed[0].load_state_dict(dict(old[0].named_parameters()))
    resumed[1].load_state_dict(deepcopy(old[1].state_dict()))
    for each in old, resumed:
        step(*each)
    assert_close(resumed[0].state_dict(), old[0].state_dict())
    assert not any(map(torch.equal, resumed[0].conv.parameters(), case["state_dict"].values()))


def test_loading_keeps_the_mode_the_frozen_weights_and_the_random_numbers(case):
    conv, state = new(case).eval().requires_grad_(False), torch.get_rng_state()
    with torch.inference_mode():
        conv.load_state_dict(case["state_dict"])
    assert torch.get_rng_state().equal(state)
    assert not any(part.training for part in conv.modules())
    assert not any(weight.requires_grad or weight.is_inference() for weight in conv.parameters())


def test_a_lazy_layer_on_the_meta_device_is_assigned_the_weights(case):
    with torch.device("meta"):
        conv = KroneckerConv(-1, case["args"][1], **case["options"])
    conv.load_state_dict(case["state_dict"], assign=True)
    assert_old_output(conv, case)


def test_a_reset_forgets_every_old_weight(case):
    convs = loaded(case), case["module"]
    torch.nn.init.ones_(convs[0].bias)
    for conv in convs:
        torch.manual_seed(1)
        conv.reset_parameters()
    assert_close(*(conv.state_dict() for conv in convs))
    assert not any(map(torch.equal, convs[0].parameters(), case["state_dict"].values()))


def test_part_of_the_weights_for_other_features(case):
    del case["state_dict"]["lin_nodes.weight"]
    conv = new(case, in_channels=-1)
    assert conv.load_state_dict(case["state_dict"], strict=False) == (["lin_nodes.weight"], [])
    assert apply(conv, **case["inputs"] | {"x": case["inputs"]["x"][:, :2]}).isfinite().all()
    assert_close(conv.lin_factor.weight, case["state_dict"]["lin_factor.weight"])


def test_a_subclass_keeps_its_own_forward_and_the_order_of_its_weights(case):
    conv = new(case, Scaled)
    optimizer, own = torch.optim.SGD(conv.parameters()), conv.conv.state_dict(prefix="conv.")
    conv.load_state_dict(case["state_dict"] | own | {"scale": torch.tensor(2.0)})
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, conv.parameters()))
    bias, *others = case["state_dict"]
    for each in conv, pickle.loads(pickle.dumps(conv)):
        assert isinstance(each, Scaled)
        assert_old_output(each, case | {"output": 2 * case["output"]})
        names = [name for name, _ in each.named_parameters()]
        assert names == [bias, "scale", *others, *own]


def test_a_new_subclass_may_use_the_old_names():
    conv = KroneckerConv(3, 3)
    conv.lin_hops, conv.bias = Linear(1, 1), torch.nn.Parameter(torch.ones(3))
    conv.load_state_dict(conv.state_dict())
    assert type(conv) is type(deepcopy(conv)) is KroneckerConv
