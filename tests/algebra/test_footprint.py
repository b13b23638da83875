"""A footprint is a value that adds and scales, and that an exported program keeps as text."""

import pickle
from dataclasses import FrozenInstanceError
from time import process_time

import pytest
import torch
from helpers import OperationLog
from pickled_objects import FOLDER, PROGRAMS
from traced import needs_compiler, quiet

from pyg_univgnn import Footprint
from pyg_univgnn._algebra.cost import Census
from pyg_univgnn._ops.admission import Request, read_request
from pyg_univgnn.nn import KroneckerConv, KroneckerGNN, UniversalConv

FIRST = Footprint(2, held=1, saved=2, scratch=30, work=4)
SECOND = Footprint("edges", held=5) + Footprint(2, held=10, saved=20, scratch=3, work=40)


def test_steps_share_their_scratch_and_all_else_adds_up():
    expected = Footprint(2, held=11, saved=22, scratch=30, work=44) + Footprint("edges", held=5)
    assert FIRST + SECOND == SECOND + FIRST == expected
    assert 3 * SECOND == SECOND * 3 == SECOND + SECOND + SECOND
    assert 0 * FIRST == Footprint() == Footprint(3)
    assert Footprint(1, held=2.25) == Footprint(1, held=3)


def test_it_is_an_immutable_value_that_prints_as_its_formula():
    total = FIRST + SECOND
    assert len({total, eval(repr(total)), pickle.loads(pickle.dumps(total))}) == 1
    with pytest.raises(FrozenInstanceError):
        total.terms = ()


@pytest.mark.parametrize("per", ["pairs", "walks", "3", -1])
def test_an_unknown_kind_of_row_is_refused(per):
    with pytest.raises(ValueError, match=r"^per is"):
        Footprint(per, held=1)


def test_each_kind_of_row_is_counted():
    census, path = Census.of([2, 4]), torch.tensor([[2, 3, 4], [3, 4, 5]])
    counts = {0: 2, 1: 6, 2: 20, 3: 72, "1-walks": 3, "2-walks": 5, "3-walks": 6}
    for per, count in counts.items():
        assert Request(Footprint(per, work=7)).cost(census, path).work == 7 * count
    assert Request(Footprint("edges", work=1)).cost(census, path.repeat(1, 10)).work == 30


def test_a_request_survives_as_text():
    request = Request(FIRST, 8, True, 3, SECOND, 5)
    assert read_request(*request.as_arguments("it")) == (request, "it")


def assert_refused_at_once(program, arguments, message):
    start = process_time()
    with OperationLog() as log, pytest.raises(ValueError, match=message):
        program(**arguments)
    assert process_time() - start < 1
    assert log.largest < 10**7


def star(n):
    return torch.stack([torch.zeros(n - 1).long(), torch.arange(1, n)])


@needs_compiler
@quiet
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_of_an_earlier_release_refuses_a_huge_graph(name):
    inputs, _ = torch.load(FOLDER / "programs-0.9.0/outputs.pt", weights_only=False)[name]
    program, n = torch.export.load(FOLDER / f"programs-0.9.0/{name}.pt2").module(), 100_000
    rows = {"x": n, "batch": n, "edge_attr": n - 1, "edge_weight": n - 1}
    huge = {k: v.new_zeros(rows[k], *v.shape[1:]) if k in rows else v for k, v in inputs.items()}
    assert_refused_at_once(program, huge | {"edge_index": star(n)}, "100000 nodes.*set_limits")


@needs_compiler
@quiet
@pytest.mark.slow
@pytest.mark.parametrize("trace", ["compile", "export"])
@pytest.mark.parametrize(
    "module", [KroneckerGNN(2, 16, 1), UniversalConv(2, 4), KroneckerConv(2, 4, max_degree=None)]
)
def test_traced_code_refuses_a_huge_graph(module, trace):
    small, huge = ({"x": torch.ones(n, 2), "edge_index": star(n)} for n in (7, 100_000))
    if trace == "export":
        free = torch.export.Dim.DYNAMIC
        shapes = {"x": {0: free}, "edge_index": {1: free}}
        program = torch.export.export(module, (), small, dynamic_shapes=shapes).module()
    else:
        program = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)
    program(**small)
    start = process_time()
    with pytest.raises(ValueError, match=rf"{type(module).__name__} on .*100000 nodes.*set_limits"):
        program(**huge)
    assert process_time() - start < 1
