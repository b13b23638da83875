"""A ``KroneckerGNN`` that loads a released file takes the defaults with which that was trained."""

import pickle

import pytest
import torch
from pickled_objects import FOLDER
from saved_weights import construct, output
from torch.testing import assert_close

from pyg_univgnn.nn import KroneckerGNN

SAVED = torch.load(FOLDER / "modules-0.9.0.pt", weights_only=False)
CASES = [
    case | {"module": case["class"], "pickled": case["module"]}
    for case in SAVED["cases"]
    if case["class"] == "KroneckerGNN"
]
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: str(case["options"]))


def with_defaults(**wanted):
    """Return the first case that has these options, and leaves the walks and the path unstated."""
    for case in CASES:
        options = case["options"]
        if wanted.items() <= options.items() and not {"walk_length", "node_channels"} & {*options}:
            return case
    raise LookupError(wanted)


def assert_saved_output(model, case):
    assert_close(output(model, SAVED["inputs"]), case["output"], rtol=1e-10, atol=1e-10)


@every_case
def test_what_it_saves_again_loads_into_a_model_with_the_same_arguments(case):
    loaded = construct(case).double()
    loaded.load_state_dict(case["state_dict"])
    for source in loaded, pickle.loads(pickle.dumps(loaded)), case["pickled"]:
        again = construct(case).double()
        again.load_state_dict(source.state_dict())
        assert_saved_output(again, case)


@every_case
def test_an_optimiser_that_was_built_first_holds_the_files_weights_in_their_order(case):
    model = construct(case).double()
    optimizer, random_state = torch.optim.Adam(model.parameters()), torch.get_rng_state()
    model.load_state_dict(case["state_dict"])
    assert torch.get_rng_state().equal(random_state)
    (held,) = (group["params"] for group in optimizer.param_groups)
    assert list(map(id, held)) == list(map(id, model.parameters()))
    assert_close(held, list(case["pickled"].parameters()))


def test_a_new_head_on_a_released_body_is_drawn_and_has_todays_readout():
    case = with_defaults(level="graph", hops=2)
    case = case | {"options": {k: v for k, v in case["options"].items() if k != "readout"}}
    body = {k: v for k, v in case["state_dict"].items() if not k.startswith("lin_") or "hops" in k}
    model = construct(case).double()
    model.load_state_dict(body, strict=False)
    assert "readout" not in repr(model) and model.head.lin_nodes.weight.all()
    arguments = SAVED["inputs"] | {"return_states": True}
    assert_close(*(each(**arguments)[1][-1].nodes for each in (model, case["pickled"])))


def test_a_block_that_the_file_lacks_keeps_the_pace_that_it_was_drawn_for():
    case = with_defaults(hops=2)
    in_channels, width, depth, *rest = case["args"]
    model = KroneckerGNN(in_channels, width, depth + 1, *rest, **case["options"])
    body = {k: v for k, v in case["state_dict"].items() if not k.startswith("lin_") or "hops" in k}
    model.load_state_dict(body, strict=False)
    assert [block.pace for block in model.blocks] == [1] * depth + [0.25]


def test_a_stated_pace_must_be_that_of_the_released_versions():
    case = with_defaults(hops=2)
    slow, full = (construct(case | {"options": case["options"] | {"pace": p}}) for p in (0.25, 1))
    with pytest.raises(RuntimeError, match="saved with pace=1"):
        slow.load_state_dict(case["state_dict"])
    full.double().load_state_dict(case["state_dict"])
    assert_saved_output(full, case)


def test_the_options_in_the_changelog_build_the_former_model():
    case = with_defaults(level="graph", hops=2)
    former = {"gated": False, "act": "relu", "walk_length": 0, "readout": "sum", "pace": 1}
    former |= {"node_channels": 64, "max_degree": None}
    model = construct(case | {"options": former | case["options"]}).double()
    model.wide_path.adapts = False
    model.load_state_dict(dict(case["pickled"].named_parameters()))
    assert_saved_output(model, case)


def test_a_file_that_has_lost_all_signs_of_its_age_is_refused():
    case = with_defaults(hops=2)
    weights = {k: v for k, v in case["state_dict"].items() if k != "_extra_state"}
    with pytest.raises(RuntimeError, match="keep their _extra_state"):
        construct(case).load_state_dict(weights, strict=False)


@pytest.mark.parametrize("level", ["link", "node"])
def test_a_subclass_that_saved_a_state_of_its_own(level):
    class Own(KroneckerGNN):
        def get_extra_state(self):
            return {"epoch": 3}

        def set_extra_state(self, state):
            pass

    case = next(case for case in CASES if case["options"].get("level") == level)
    case = case | {"state_dict": case["state_dict"] | {"_extra_state": {"epoch": 3}}}
    first, second = (Own(*case["args"], **case["options"], max_degree=None).double() for _ in "12")
    first.load_state_dict(case["state_dict"])
    second.load_state_dict(first.state_dict())
    assert_saved_output(second, case)


def test_functional_call_refuses_a_released_file_until_it_is_loaded():
    case = next(case for case in CASES if case["options"].get("level") == "link")
    with pytest.raises(RuntimeError, match="load_state_dict first"):
        torch.func.functional_call(construct(case), case["state_dict"], (), SAVED["inputs"])


def test_new_parts_join_the_groups_of_their_neighbours():
    model = KroneckerGNN(3, 4, 2, hops=2, level="graph", jk="lstm")
    model.head.jk.requires_grad_(False)

    def split():
        named = list(model.named_parameters())
        return [
            [w for name, w in named if ("head" in name) == in_head] for in_head in (False, True)
        ]

    optimizer = torch.optim.SGD([{"params": part} for part in split()])
    model.load_state_dict({"_extra_state": 0.02}, strict=False)
    held = [group["params"] for group in optimizer.param_groups]
    assert [[*map(id, part)] for part in held] == [[*map(id, part)] for part in split()]
    assert all(w.requires_grad != ("jk" in name) for name, w in model.named_parameters())
