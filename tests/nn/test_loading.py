"""Loading changes what was loaded and nothing else, however the dict was made."""

import pytest
import torch
from helpers import random_batch, through_safetensors
from saved_weights import FOLDER, output
from saved_weights import construct as construct_saved
from subjects import build, construct, every_kind, run
from torch.testing import assert_close

from pyg_univgnn.nn import PPGN, KroneckerGNN


def saved_deep_model(version):
    saved = torch.load(FOLDER / f"{version}.pt", weights_only=True)
    return next(c for c in saved["cases"] if c["module"] == "KroneckerGNN"), saved["inputs"]


def keep_in_place(state, wanted):
    """Unlike a comprehension, this keeps the versions that torch saved with the weights."""
    for name in [name for name in state if not wanted(name)]:
        del state[name]
    return state


WITHOUT_EPSILON = {
    "named_parameters": lambda module: dict(module.named_parameters()),
    "average": lambda module: {name: (p + p) / 2 for name, p in module.named_parameters()},
    "filtered in place": lambda module: keep_in_place(
        module.state_dict(), lambda name: name.endswith(("weight", "bias"))
    ),
}


@every_kind
@pytest.mark.parametrize("how", WITHOUT_EPSILON)
def test_the_parameters_alone_give_the_same_outputs(kind, how):
    source, target = (torch.nn.ModuleDict({"gnn": build(kind, edge_dim=2)}) for _ in range(2))
    missing, _ = target.load_state_dict(WITHOUT_EPSILON[how](source), strict=False)
    assert missing == (["gnn._extra_state"] if isinstance(source.gnn, KroneckerGNN) else [])
    data = random_batch([4, 3])
    assert torch.equal(run(target.gnn, data), run(source.gnn, data))


@pytest.mark.parametrize("how", WITHOUT_EPSILON)
def test_a_strict_load_asks_for_the_epsilon(how):
    source, target = (torch.nn.ModuleDict({"gnn": build("deep-3-node")}) for _ in range(2))
    with pytest.raises(RuntimeError, match=r"epsilon.*strict=False.*'gnn._extra_state': 0.02"):
        target.load_state_dict(WITHOUT_EPSILON[how](source))


@pytest.mark.parametrize("version", ["0.3.0", "0.4.0"])
@pytest.mark.parametrize("prefix", ["blocks.0.", "blocks.", "lin_out."])
def test_part_of_a_models_own_weights_changes_nothing(version, prefix):
    case, inputs = saved_deep_model(version)
    module = construct_saved(case).double()
    module.load_state_dict(case["state_dict"])
    part = keep_in_place(case["state_dict"], lambda name: name.startswith(prefix))
    module.load_state_dict(dict(part), strict=False)
    assert_close(output(module, inputs), case["output"])


@pytest.mark.parametrize(("version", "eps"), [("0.3.0", 1e-5), ("0.4.0", 0.02)])
def test_an_old_file_cut_down_in_place_could_be_either_version(version, eps):
    case, inputs = saved_deep_model(version)
    module, state = construct_saved(case).double(), case["state_dict"]
    module.load_state_dict({n: w for n, w in state.items() if n.startswith("lin_")}, strict=False)
    keep_in_place(state, lambda name: name.startswith(("embedding.", "blocks.")))
    with pytest.raises(RuntimeError, match=r"0\.3 or 0\.4.*epsilon.*add '_extra_state': 0.02"):
        module.load_state_dict(state, strict=False)
    state["_extra_state"] = eps
    module.load_state_dict(state, strict=False)
    assert_close(output(module, inputs), case["output"])


def test_weights_of_version_3_are_known_without_their_last_layer():
    case, inputs = saved_deep_model("0.3.0")
    module, state = construct_saved(case).double(), case["state_dict"]
    module.lin_out.load_state_dict({n: state.pop(f"lin_out.{n}") for n in ("weight", "bias")})
    module.load_state_dict(state, strict=False)
    assert_close(output(module, inputs), case["output"])


@pytest.mark.parametrize("assign", [False, True])
def test_weights_of_version_3_in_a_plain_dict_load_as_the_error_says(assign):
    case, inputs = saved_deep_model("0.3.0")
    module = construct_saved(case).double()
    weights = through_safetensors(case["state_dict"])
    with pytest.raises(RuntimeError, match=r"1e-05 if version 0\.3"):
        module.load_state_dict(weights, assign=assign)
    module.load_state_dict(weights | {"_extra_state": 1e-05}, assign=assign)
    assert_close(output(module, inputs), case["output"])


@every_kind
def test_safetensors_and_averages_of_state_dicts(kind):
    source, data = build(kind, edge_dim=2), random_batch([4, 3])
    stored = through_safetensors(source.state_dict())
    for weights in (stored, {name: torch.stack([w, w]).mean(0) for name, w in stored.items()}):
        target = build(kind, edge_dim=2)
        target.load_state_dict(weights)
        assert torch.equal(run(target, data), run(source, data))


@pytest.mark.parametrize(
    "kind",
    ["conv-3", "graph", "deep-3-node", "ign-graph", "ppgn-graph", "local-conv", "local-3-node"],
)
@pytest.mark.parametrize(("in_channels", "edge_dim"), [(-1, 2), (3, -1), (-1, -1)])
def test_a_lazy_module_keeps_whatever_part_was_loaded(kind, in_channels, edge_dim):
    weights, data = dict(build(kind, edge_dim=2).named_parameters()), random_batch([3])
    for name in weights:
        for part in ({name}, set(weights) - {name}):
            lazy = construct(kind, in_channels, edge_dim=edge_dim).double()
            lazy.load_state_dict({each: weights[each] for each in part}, strict=False)
            run(lazy, data)
            assert all(torch.equal(lazy.get_parameter(each), weights[each]) for each in part), name


def test_biases_that_a_lazy_ppgn_does_not_load_are_zero():
    weights = {k: v for k, v in PPGN(3, 64, 1, edge_dim=2).state_dict().items() if "bias" not in k}
    torch.full((64,), torch.nan)  # What fresh memory would then hold.
    model = PPGN(-1, 64, 1, edge_dim=-1)
    model.load_state_dict(weights, strict=False)
    assert not any(value.any() for name, value in model.state_dict().items() if "bias" in name)


def test_weights_under_another_prefix_are_not_blamed_on_epsilon():
    model = KroneckerGNN(0, 4, 1)
    with pytest.raises(RuntimeError, match=r"module\.blocks") as error:
        model.load_state_dict(torch.optim.swa_utils.AveragedModel(model).state_dict())
    assert "strict=False" not in str(error.value)
