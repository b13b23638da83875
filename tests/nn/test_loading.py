"""Loading changes what was loaded and nothing else, however the dict was made."""

import pytest
import torch
from helpers import random_batch, through_safetensors
from saved_weights import FOLDER, output
from saved_weights import construct as construct_saved
from subjects import build, construct, every_kind, run
from torch.testing import assert_close

from pyg_univgnn.nn import PPGN


def saved_deep_model(version):
    saved = torch.load(FOLDER / f"{version}.pt", weights_only=True)
    return next(c for c in saved["cases"] if c["module"] == "KroneckerGNN"), saved["inputs"]


def keep_in_place(state, wanted):
    """Unlike a comprehension, this keeps the versions that torch saved with the weights."""
    for name in [name for name in state if not wanted(name)]:
        del state[name]
    return state


WITHOUT_OPTIONS = {
    "named_parameters": lambda module: dict(module.named_parameters()),
    "average": lambda module: {name: (p + p) / 2 for name, p in module.named_parameters()},
    "filtered in place": lambda module: keep_in_place(
        module.state_dict(), lambda name: name.endswith(("weight", "bias"))
    ),
}


@every_kind
@pytest.mark.parametrize("how", WITHOUT_OPTIONS)
def test_the_parameters_alone_give_the_same_outputs(kind, how):
    source, target = (torch.nn.ModuleDict({"gnn": build(kind, edge_dim=2)}) for _ in range(2))
    target.load_state_dict(WITHOUT_OPTIONS[how](source))
    data = random_batch([4, 3])
    assert torch.equal(run(target.gnn, data), run(source.gnn, data))


@pytest.mark.parametrize("prefix", ["blocks.0.", "blocks.", "lin_out.", "lin_hidden."])
def test_part_of_a_models_own_weights_changes_nothing(prefix):
    case, inputs = saved_deep_model("0.4.0")
    module = construct_saved(case).double()
    module.load_state_dict(case["state_dict"])
    part = keep_in_place(case["state_dict"], lambda name: name.startswith(prefix))
    assert module.load_state_dict(dict(part), strict=False).unexpected_keys == []
    assert_close(output(module, inputs), case["output"])


@pytest.mark.parametrize("eps", [1e-5, torch.tensor(1e-5, dtype=torch.float64)])
def test_a_released_files_epsilon_reaches_the_blocks_and_is_saved_again(eps):
    case, _ = saved_deep_model("0.9.0")
    module, again = construct_saved(case), construct_saved(case)
    module.load_state_dict(case["state_dict"] | {"_extra_state": eps})
    again.load_state_dict(module.state_dict())
    assert [block.eps for block in again.blocks] == [1e-5] * 2


@pytest.mark.parametrize("updates", [False, True])
def test_a_filter_that_drops_a_released_files_head_is_an_error(updates):
    case, _ = saved_deep_model("0.9.0")
    own = (module := construct_saved(case).double()).state_dict()
    kept = {name: weight for name, weight in case["state_dict"].items() if name in own}
    with pytest.raises(RuntimeError, match="have lin_out, but nothing of the head"):
        module.load_state_dict(own | kept if updates else kept, strict=False)


def test_a_layer_that_has_moved_cannot_be_replaced_by_its_old_name():
    with pytest.raises(AttributeError, match=r"set model\.head\.lin_hidden"):
        construct_saved(saved_deep_model("0.9.0")[0]).lin_hidden = torch.nn.Identity()


@pytest.mark.parametrize("version", ["0.4.0", "0.9.0"])
def test_weights_keep_the_order_on_which_an_optimisers_state_relies(version):
    for case in torch.load(FOLDER / f"{version}.pt", weights_only=True)["cases"]:
        module = construct_saved(case).double()
        module.load_state_dict(case["state_dict"])
        saved = [weight for name, weight in case["state_dict"].items() if name != "_extra_state"]
        assert_close(list(module.parameters()), saved)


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
