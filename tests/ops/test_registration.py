"""``opcheck`` and both gradchecks, on calls of every operator in every back end."""

from functools import cache
from unittest.mock import patch

import pytest
import torch
from helpers import packing_of
from torch.autograd import gradcheck, gradgradcheck
from torch.utils._python_dispatch import TorchDispatchMode
from traced import arguments, needs_compiler, quiet

from pyg_univgnn import GraphTensor, edge_product, einsum, graph_norm
from pyg_univgnn import _kernels as backends
from pyg_univgnn._ops import bridges, contract, hidden, library, local, matmul, norm, triangles
from pyg_univgnn.nn import UniversalConv, UniversalLayer

pytestmark = quiet
REGISTERED = sorted(
    name.removeprefix("pyg_univgnn::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("pyg_univgnn::")
)
TABLES = [
    "admit",
    "admit_local",
    "confirm",
    "extent",
    "locate",
    "number",
    "read",
    "select",
    "support",
]
COMPILED = [
    "contract",
    "contract_local",
    "hidden_sums",
    "hidden_sums_gradient",
    "scores",
    "scores_gradient",
]
COMPILED += ["bridges", "triangle_sums", "triangle_sums_gradient"]
CASES = [(name, "reference") for name in REGISTERED] + [(name, "numba") for name in COMPILED]


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "pyg_univgnn":
            # Copies, as a result may be changed in place before it is an argument again.
            copies = [each.detach().clone() if torch.is_tensor(each) else each for each in args]
            self.seen.setdefault(operation.__name__.partition(".")[0], []).append(copies)
        return operation(*args, **(kwargs or {}))


@cache
def calls(backend):
    """Those of a step of some layers with smooth activations."""
    torch.manual_seed(0)
    dtype = torch.float32 if backend == "numba" else torch.float64
    given = arguments([3, 0, 2], dtype)
    x = GraphTensor.from_list([torch.randn(n, n, 16, dtype=dtype) for n in (3, 0, 2)])
    layers = [UniversalLayer(16, 2, 1, order=3, out_order=k).to(dtype) for k in (2, 0)]
    x.values.requires_grad_()
    near = GraphTensor.from_pyg(**given, hops=2)
    near = near.with_values(torch.randn(len(near.values), 2, dtype=dtype, requires_grad=True))
    with Calls() as log, patch.object(library, "is_traced", lambda: True):
        outputs = [graph_norm(x, 0.1), einsum("ik,kj->ij", x, x), *(each(x) for each in layers)]
        outputs += [einsum("ik,jk->ij", near, near), einsum("ij,ik,kj->i", near, near * 2, -near)]
        outputs += [edge_product(near, near * 2)]
        if backend == "reference":
            outputs += [einsum("ik,il,kj,lj,kl->ij", *[x] * 5), einsum("ij->jkk", x)]
            # Maxima of nothing are infinite, and tied ones have no derivative.
            full = GraphTensor.from_list([torch.randn(3, 3, 1).double().requires_grad_()])
            outputs.append(UniversalLayer(1, 1, 1, order=3, aggr="min", act="tanh").double()(full))
            conv = UniversalConv(3, 2, 2, order=3, edge_dim=2, act="tanh").double()
            conv(**given).sum().backward()
            matmul._matmul(torch.randn(5, 3), torch.randn(3, 2))
            packing_of([0, 2, 3]).num_rows(3)
        sum(each.values.sin().sum() for each in outputs).backward()
    if backend == "reference":
        index, batch, sizes = given["edge_index"], given["batch"], torch.tensor([0, 2, 3])
        request = 2, "it", "((), 4, False, 1, ((2, 1, 0, 0, 1),))"
        log.seen |= {
            "read": [["index", index, batch, size, None, False, True] for size in (None, 3)],
            "select": [[sizes, sizes.device, 13, 2, [1, 0]]],
            "locate": [[sizes, torch.tensor([[0, 4], [1, 2]])]],
            "number": [[batch, 6]],
            "admit": [[sizes, batch, 3, index, *request]],
            "confirm": [[index[:, :1], sizes, batch, False]],
            "admit_local": [[near._support.pairs, near._support.nodes, 3, 2, *request]],
            "support": [[index, 5, 3, 2, *request]],
        }
    return log.seen


def sample(name, backend, monkeypatch):
    """A few of its calls, with a gradient wherever there is one."""
    chosen, choose = set(), backends.choose
    seen = calls(backend)[name]

    def noting_choose(*case):
        chosen.add(kernel := choose(*case))
        return kernel

    for module in (bridges, contract, hidden, local, norm, triangles):
        monkeypatch.setattr(module, "choose", noting_choose)
    for args in seen[:: max(len(seen) // 2, 1)]:
        fixed = (
            1 if name in ("scores", "hidden_maxima_gradient") else None
        )  # eps, and the stored result.
        args = [each.clone() if torch.is_tensor(each) else each for each in args]
        if name.startswith(("hidden", "walk")) and name.endswith("_gradient"):
            args[-1] = [True] * len(args[-1])
        free = [t for t, a in enumerate(args) if torch.is_tensor(a) and a.is_floating_point()]
        yield args, [t for t in free if t != fixed and args[t].requires_grad_().numel()]
    assert all(f".{backend}." in kernel.__name__ for kernel in chosen)
    assert chosen or name not in COMPILED


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize(("name", "backend"), CASES)
def test_opcheck(name, backend, monkeypatch):
    for args, _ in sample(name, backend, monkeypatch):
        if name.endswith("_gradient"):  # The compiler takes no second derivatives.
            operator = getattr(torch.ops.pyg_univgnn, name).default
            torch.library.opcheck(operator, args, test_utils="test_autograd_registration")
            args = [each.detach() if torch.is_tensor(each) else each for each in args]
        torch.library.opcheck(getattr(torch.ops.pyg_univgnn, name).default, args)


@pytest.mark.filterwarnings("ignore:Input #. requires gradient and is not a double")
@pytest.mark.parametrize(("name", "backend"), [case for case in CASES if case[0] not in TABLES])
def test_both_gradchecks(name, backend, monkeypatch):
    operator = getattr(torch.ops.pyg_univgnn, name).default
    for args, free in sample(name, backend, monkeypatch):

        def function(*inputs, args=args, free=free):
            moved = list((dict(enumerate(args)) | dict(zip(free, inputs, strict=True))).values())
            if name == "hidden_maxima_gradient":  # It reads the maxima of its own arguments.
                moved[1] = torch.ops.pyg_univgnn.hidden_maxima(*moved[2:-1]).detach()
            return operator(*moved)

        inputs = [args[t] for t in free]
        single = inputs[0].dtype == torch.float32
        options = {"eps": 1e-2, "atol": 1e-3, "rtol": 1e-2} if single else {}
        assert gradcheck(function, inputs, fast_mode=True, **options)
        assert gradgradcheck(function, inputs, fast_mode=True, **options)
