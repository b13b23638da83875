"""Weights carry the options that change what they compute."""

import pickle
from functools import partial
from io import BytesIO

import pytest
import torch
from helpers import random_batch, randomise, through_safetensors
from pickled_objects import INPUTS
from saved_weights import output
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch_geometric.nn import DegreeScalerAggregation, Set2Set, SoftmaxAggregation

from pyg_univgnn import nn

DENSE = partial(nn.KroneckerGNN, 3, 4, 2, 2, edge_dim=2)
LOCAL, GRAPH = partial(DENSE, hops=2), partial(DENSE, level="graph")
CONV = partial(nn.KroneckerConv, 3, 4, edge_dim=2)
LAYER, UNIVERSAL = (
    partial(nn.UniversalLayer, 6, 2, 2),
    partial(nn.UniversalGNN, 3, 2, 2, edge_dim=2),
)

# A constructor, an option, the value that is saved, and another value.
CASES = [
    (DENSE, "act", "relu", "tanh"),
    (DENSE, "act", torch.nn.LeakyReLU(0.3), torch.nn.LeakyReLU(0.2)),
    (DENSE, "act", "cos", "relu"),
    (LOCAL, "act", functional.elu, "relu"),
    (partial(LOCAL, level="link"), "act", "gelu", torch.nn.GELU("tanh")),
    (DENSE, "gated", False, True),
    (DENSE, "norm", "pair", "graph"),
    (DENSE, "norm", "layer", "pair"),
    (LOCAL, "norm", "layer", "pair"),
    (LOCAL, "product", "edges", "pairs"),
    (LOCAL, "max_degree", 2, None),
    (DENSE, "jk", "max", None),
    (LOCAL, "jk", "max", "last"),
    (GRAPH, "readout", ["sum", "mean"], ["mean", "sum"]),
    (GRAPH, "readout", ["sum"], "sum"),
    (GRAPH, "readout", "sum", ["sum", "mean", "max"]),
    (GRAPH, "readout", SoftmaxAggregation(t=3.0), SoftmaxAggregation(t=2.0)),
    (partial(GRAPH, jk="lstm", hops=1), "readout", "max", "mean"),
    (CONV, "act", "swish", "relu"),
    (CONV, "max_degree", 2, None),
    (CONV, "improved", True, False),
    (CONV, "add_self_loops", False, True),
    (partial(CONV, add_self_loops=False), "normalize", False, True),
    (partial(nn.KroneckerConv, -1, 4, edge_dim=2), "act", "tanh", "relu"),
    (partial(nn.UniversalConv, 3, 4, edge_dim=2), "act", torch.nn.ReLU6(inplace=True), "relu"),
    (UNIVERSAL, "act", "relu", "sigmoid"),
    (UNIVERSAL, "aggr", "sum", "mean"),
    (partial(UNIVERSAL, aggr="sum"), "basis", "orbit", "diagram"),
    (LAYER, "aggr", "max", "min"),
    (partial(nn.KroneckerLayer, 6, 2, 2), "aggr", "sum", "mean"),
    (partial(nn.KroneckerLayer, 6, 2, 2), "act", "tanh", "sigmoid"),
    (partial(nn.EquivariantLinear, 6, 2), "aggr", "sum", "mean"),
    (partial(nn.KroneckerBlock, 6), "gated", True, False),
    (partial(nn.KroneckerBlock, 6), "pace", 0.25, 1.0),
    (partial(nn.KroneckerBlock, 6), "norm", "layer", "graph"),
]
every_option = pytest.mark.parametrize(("build", "name", "saved", "other"), CASES)


@pytest.fixture
def inputs():
    data = random_batch([5, 3])
    return {name: data[name] for name in INPUTS}


def source_of(build, inputs, **options):
    module = build(**options).double()
    output(module, inputs)  # It may be lazy.
    return randomise(module)


@every_option
def test_a_default_follows_the_weights(build, name, saved, other, inputs):
    source, target = source_of(build, inputs, **{name: saved}), build().double()
    known = set(target.parameters())
    target.load_state_dict(source.state_dict())
    assert_close(output(target, inputs), output(source, inputs))
    assert set(target.parameters()) == known  # An optimiser may hold them.
    again = pickle.loads(pickle.dumps(build().double()))
    again.load_state_dict(target.state_dict())
    assert_close(output(again, inputs), output(source, inputs))
    source = source_of(build, inputs, **{name: other})
    target.load_state_dict(source.state_dict())
    assert_close(output(target, inputs), output(source, inputs))


@every_option
@pytest.mark.parametrize("strict", [True, False])
def test_a_stated_option_must_agree(build, name, saved, other, strict, inputs):
    weights = source_of(build, inputs, **{name: saved}).state_dict()
    build(**{name: saved}).load_state_dict(weights, strict)
    with pytest.raises(RuntimeError, match=f"saved with {name}="):
        build(**{name: other}).load_state_dict(weights, strict)


def through_torch(weights):
    torch.save(weights, file := BytesIO())
    return torch.load(BytesIO(file.getvalue()), weights_only=True)


def moving_average(weights):
    average = {name: each.clone() for name, each in weights.items()}
    for _ in range(100):
        for name, each in weights.items():
            average[name].mul_(0.99).add_(each, alpha=0.01)
    return average


@pytest.mark.parametrize(
    "store",
    [
        through_safetensors,
        through_torch,
        moving_average,
        lambda weights: {k: torch.stack([v] * 3).mean(0) for k, v in weights.items()},
        lambda weights: {k: sum([v.bfloat16()] * 7) / 7 for k, v in weights.items()},
        lambda weights: {
            k: v for k, v in weights.items() if v.shape == GRAPH().state_dict()[k].shape
        },
    ],
)
def test_options_survive(store, inputs):
    options = {"act": "relu", "gated": False, "norm": "layer", "readout": ["mean", "min", "max"]}
    weights = store(source_of(GRAPH, inputs, **options).state_dict())
    stated, target = GRAPH(**options).double(), GRAPH().double()
    for module in stated, target:
        module.load_state_dict(weights)
    assert_close(output(target, inputs), output(stated, inputs))


def scaler(name):
    return DegreeScalerAggregation("mean", name, torch.tensor([1, 2, 3]))


def test_an_average_of_different_options_is_refused():
    first, other = (DENSE(act=act).state_dict() for act in ("silu", "tanh"))
    with pytest.raises(RuntimeError, match="average of modules with different options"):
        DENSE().load_state_dict({name: (first[name] + other[name]) / 2 for name in first})


@pytest.mark.parametrize(
    ("saved", "stated"),
    [
        ("relu", torch.relu),
        (torch.nn.ReLU(inplace=True), lambda x: x.clamp(min=0)),
        ("swish", "silu"),
        (torch.nn.PReLU(init=0.1), "prelu"),
        (torch.nn.RReLU(), torch.nn.RReLU().eval()),
    ],
)
def test_spellings_of_one_function_agree(saved, stated, inputs):
    source, target = source_of(CONV, inputs, act=saved).eval(), CONV(act=stated).double().eval()
    target.load_state_dict(source.state_dict())
    assert_close(output(target, inputs), output(source, inputs))


@pytest.mark.parametrize(
    ("name", "saved", "stated"),
    [
        ("act", lambda x: x.sin(), {}),
        ("act", lambda x: x.sin(), {"act": lambda x: x.cos()}),
        ("act", "prelu", {}),
        ("jk", "lstm", {}),
        ("jk", "cat", {}),
        ("jk", "cat", {"jk": "max"}),
        ("readout", "median", {}),
        ("readout", Set2Set(8, 1), {"readout": Set2Set(8, 5)}),
        ("readout", scaler("identity"), {"readout": scaler("attenuation")}),
        ("readout", SoftmaxAggregation(learn=True), {}),
    ],
)
def test_what_cannot_be_followed_is_named(name, saved, stated):
    with pytest.raises(RuntimeError, match=f"saved with {name}="):
        GRAPH(**stated).load_state_dict(GRAPH(**{name: saved}).state_dict(), strict=False)


def test_an_option_that_was_set_by_hand_counts_as_stated():
    changed = CONV()
    changed.act = torch.nn.Tanh()
    with pytest.raises(RuntimeError, match=r"saved with act=ReLU\(\), but .* act=Tanh\(\)"):
        changed.load_state_dict(CONV().state_dict())


@pytest.mark.parametrize("model", [nn.KroneckerGNN, nn.IGN, nn.PPGN])
def test_the_level_binds_only_whole_weights(model, inputs):
    options = {"readout": "sum"} if model is nn.KroneckerGNN else {}  # Both heads have one shape.
    weights = model(3, 4, 1, level="graph", **options).state_dict()
    with pytest.raises(RuntimeError, match="saved with level='graph'"):
        model(3, 4, 1).load_state_dict(weights)
    weights.popitem()
    assert len(model(3, 4, 1).load_state_dict(weights, strict=False).missing_keys) == 1
    model(3, 4, 1, level="pair").load_state_dict(model(3, 4, 1, level="edge").state_dict())


def test_a_new_head_is_free_and_the_blocks_are_not(inputs):
    source = source_of(GRAPH, inputs, readout=["sum", "mean"], jk="cat", gated=False)
    body = {k: v for k, v in source.state_dict().items() if not k.startswith(("head.", "lin_out."))}
    target = GRAPH(readout="max", jk="max").double()
    target.load_state_dict(body, strict=False)
    states = (module(**inputs, return_states=True)[1][-1].nodes for module in (source, target))
    assert_close(*states)
    with pytest.raises(RuntimeError, match="saved with gated=False"):
        DENSE(gated=True).blocks.load_state_dict(source.blocks.state_dict())


def test_fine_tuning_with_whichever_weights_fit():
    file, target = (
        DENSE(act="relu").state_dict(),
        nn.KroneckerGNN(3, 4, 2, 7, edge_dim=2, level="graph", readout="sum"),
    )
    own = target.state_dict()
    own.update({name: each for name, each in file.items() if each.shape == own[name].shape})
    target.load_state_dict(own)
    assert isinstance(target.act, torch.nn.ReLU)
    assert_close(target.head.lin_hidden.weight, file["head.lin_hidden.weight"])


def test_weights_that_were_read_into_a_modules_own_state_dict(inputs):
    source, target = source_of(GRAPH, inputs, readout=["max", "min", "sum"]), GRAPH().double()
    own = target.state_dict()
    for name, each in source.state_dict().items():
        own[name].copy_(each)
    target.load_state_dict(own)
    assert_close(output(target, inputs), output(source, inputs))


@pytest.mark.parametrize(
    "alter", [parametrizations.weight_norm, partial(prune.identity, name="weight")]
)
def test_a_layer_that_cannot_be_resized_names_the_option(alter):
    source, target = GRAPH(readout=["sum", "max"]), GRAPH()
    alter(source.head.lin_hidden), alter(target.head.lin_hidden)
    with pytest.raises(RuntimeError, match=r"saved with readout=.*weights of the head"):
        target.load_state_dict(source.state_dict())


def test_functional_call_checks_the_options_and_changes_none(inputs):
    source, target = source_of(DENSE, inputs, gated=False), DENSE().double()
    before, weights = output(target, inputs), source.state_dict()
    with pytest.raises(RuntimeError, match="saved with gated=False"):
        torch.func.functional_call(target, weights, (), inputs)
    assert_close(output(target, inputs), before)
    found = torch.func.functional_call(DENSE(gated=False), weights, (), inputs)
    assert_close(found, output(source, inputs))


def test_a_subclass_may_save_a_state_of_its_own():
    class Own(nn.KroneckerConv):
        def get_extra_state(self):
            return torch.ones(3)

        def set_extra_state(self, state):
            self.loaded = state

    (target := Own(3, 3)).load_state_dict(Own(3, 3).state_dict())
    assert target.loaded.tolist() == [1, 1, 1]
    missing, _ = target.load_state_dict(dict(target.named_parameters()), strict=False)
    assert missing == ["_extra_state"]


def test_a_local_model_never_takes_the_norm_of_whole_graphs():
    with pytest.raises(RuntimeError, match="saved with norm='graph'"):
        LOCAL().blocks.load_state_dict(DENSE().blocks.state_dict())


def test_the_advice_for_loading_all_the_same_works():
    weights = DENSE(act="silu").state_dict()
    with pytest.raises(RuntimeError, match="drop the keys that end in _extra_state"):
        (target := DENSE(act="tanh")).load_state_dict(weights)
    target.load_state_dict({k: v for k, v in weights.items() if "_extra_state" not in k}, False)
    assert isinstance(target.act, torch.nn.Tanh)
    assert_close(target.lin_out.weight, weights["lin_out.weight"])


@pytest.mark.parametrize("build", [DENSE, CONV, LAYER, UNIVERSAL])
def test_every_entry_is_on_the_modules_device_and_none_is_float64(build):
    """Lightning restores a model to the device of the first entry, and MPS has no float64."""
    weights = build().to("meta").state_dict()
    assert {(each.device.type, each.dtype) for each in weights.values()} == {
        ("meta", torch.float32)
    }
    build().to("meta").load_state_dict(weights)


def test_saving_and_loading_draw_no_random_numbers():
    source, target = GRAPH(act=torch.nn.RReLU(), readout="max"), GRAPH()
    state = torch.get_rng_state()
    target.load_state_dict(source.state_dict())
    assert torch.get_rng_state().equal(state)
