"""Compare the size limit's estimate with the rise in resident memory. Needs Linux with glibc.

Each case runs on as many random graphs as bring its estimate to ``--gigabytes``.
"""

import argparse
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from benchmarks.measure import peak_growth
from pyg_univgnn import GraphTensor, edge_product, einsum, nn, set_backend, set_limits

LOWEST, HIGHEST = 0.8, 3

Step = Callable[[], None]


class Product(NamedTuple):
    """An einsum, or ``edge_product``, on dense tensors or on those within ``hops``."""

    equation: str
    widths: tuple[int, ...]
    """The channels of each operand."""
    hops: int | None = None


class Case(NamedTuple):
    name: str
    build: Callable[[], torch.nn.Module | Product]
    nodes: int
    """Of each graph."""
    degree: int


def case(subject: Any, *arguments: Any, n: int = 48, degree: int = 4, **options: Any) -> Case:
    shown = [*map(repr, arguments), *(f"{name}={value!r}" for name, value in options.items())]
    name = f"{subject.__name__}({', '.join(shown)})"
    return Case(name, partial(subject, *arguments, **options), n, degree)


CASES = [
    case(nn.EquivariantLinear, 32, 32),
    case(nn.EquivariantLinear, 1, 1),
    case(nn.EquivariantLinear, 32, 4, out_order=0),
    case(nn.EquivariantLinear, 4, 32, in_order=1),
    case(nn.EquivariantLinear, 8, 8, in_order=3, out_order=3, n=24),
    case(nn.EquivariantLinear, 16, 16, aggr="min"),
    case(nn.UniversalLayer, 8, 32, 8),
    case(nn.UniversalLayer, 8, 32, 8, order=3, out_order=1),
    case(nn.UniversalLayer, 4, (8, 4), 4, order=(2, 3), out_order=2),
    case(nn.UniversalLayer, 8, 16, 8, order=3, aggr="max", n=16),
    case(nn.KroneckerLayer, 8, 32, 8, out_order=1),
    case(nn.KroneckerLayer, 8, 8, 8, out_order=2),
    case(nn.KroneckerLayer, 8, 8, 8, orders=(3, 1), out_order=1, n=24),
    case(nn.KroneckerBlock, 32),
    case(nn.UniversalConv, 8, 32),
    case(nn.UniversalConv, 8, 32, degree=40),
    case(nn.UniversalConv, 8, 16, order=3),
    case(nn.KroneckerConv, 64, 64, n=200, degree=2),
    case(nn.KroneckerConv, 1000, 7, hops=1, n=200, degree=1),
    case(nn.KroneckerConv, 8, 8, pair_channels=40, act="gelu", n=200, degree=3),
    case(nn.UniversalGNN, 8, 32, 8, level="graph"),
    case(nn.UniversalGNN, 8, 16, 4, order=3, level="pair"),
    case(nn.KroneckerGNN, 8, 32, 4),
    case(nn.KroneckerGNN, 8, 16, 1, level="pair"),
    case(nn.KroneckerGNN, 8, 16, 2, level="edge", degree=40),
    case(nn.KroneckerGNN, 8, 24, 3, dropout=0.1, act="gelu"),
    case(nn.KroneckerGNN, 8, 32, 2, order=4, n=20),
    case(nn.KroneckerGNN, 8, 16, 2, order=4, state_order=3, n=16),
    case(nn.KroneckerGNN, 8, 16, 4, gated=True, norm="layer", act="silu"),
    case(nn.KroneckerGNN, 8, 16, 8, ckpt_grad=True),
    case(nn.KroneckerGNN, 8, 16, 1, walk_length=24),
    case(nn.KroneckerGNN, 8, 16, 4, level="pair", jk="cat"),
    case(nn.KroneckerGNN, 8, 16, 2, node_channels=256),
    case(nn.KroneckerGNN, 8, 16, 2, 1, level="link"),
    case(nn.KroneckerGNN, 8, 32, 3, hops=2, n=200, degree=2),
    case(nn.KroneckerGNN, 8, 32, 2, hops=1, level="graph", node_channels=256, n=200, degree=1),
    case(nn.KroneckerGNN, 8, 16, 2, hops=2, walk_length=4, node_channels=0, n=200, degree=3),
    case(nn.KroneckerGNN, 8, 16, 2, 1, hops=2, level="link", n=200, degree=3),
    case(nn.PPGN, 8, 32, 3, level="graph"),
    case(nn.IGN, 8, 32, 3, level="graph"),
    case(nn.IGN, 8, 16, 3, level="edge"),
    case(Product, "ik,kj->ij", (32, 32)),
    case(Product, "ik,kj->ij", (1, 1)),
    case(Product, "ij,ik,kj->i", (16, 16, 16)),
    case(Product, "ij,jk->ijk", (16, 16), n=24),
    case(Product, "ik,il,kj,lj,kl->ij", (16,) * 5, n=12),
    case(Product, "ik,kj->ij", (32, 32), hops=2, n=200, degree=2),
    case(Product, "ij,j->i", (1, 256), hops=1, n=200, degree=2),
    case(Product, "edge_product", (32, 32), hops=2, n=200, degree=2),
]


def prepare(
    subject: torch.nn.Module | Product,
    sizes: Sequence[int],
    grad: bool,
    degree: int = 4,
    input_grad: bool = True,
    dtype: torch.dtype = torch.float32,
) -> tuple[Step, int]:
    """Return a step on new random graphs, and the bytes that are estimated for it."""
    batch = torch.repeat_interleave(torch.tensor(sizes))
    spans = zip(sizes, accumulate(sizes, initial=0), strict=False)
    edges = torch.cat([first + torch.randint(n, (2, n * min(degree, n))) for n, first in spans], 1)
    if not isinstance(subject, Product):
        dtype = next(subject.parameters()).dtype

    def features(rows: int, width: int) -> Tensor:
        return torch.empty(rows, width, dtype=dtype).uniform_().requires_grad_(input_grad)

    def tensor(order: int, width: int, hops: int | None = None) -> GraphTensor:
        if hops is None:
            empty = GraphTensor.from_list([torch.empty(*[n] * order, 0) for n in sizes])
        else:
            empty = GraphTensor.from_pyg(None, edges, batch=batch, hops=hops)
            empty = empty if order == 2 else einsum("ii->i", empty)
        return empty.with_values(features(len(empty.values), width))

    if isinstance(subject, Product):
        is_einsum = "->" in subject.equation
        orders = map(len, subject.equation.split("->")[0].split(",")) if is_einsum else (2, 2)
        operands = [
            tensor(*pair, subject.hops) for pair in zip(orders, subject.widths, strict=True)
        ]
        call = partial(partial(einsum, subject.equation) if is_einsum else edge_product, *operands)
        with torch.set_grad_enabled(grad):
            estimate = _bytes_in_refusal(call)
    elif isinstance(subject, MessagePassing):
        graphs = {} if isinstance(subject, nn.KroneckerConv) else {"batch": batch}
        if getattr(subject, "level", None) == "link":
            graphs["edge_label_index"] = torch.arange(len(batch)).expand(2, -1)
        call = partial(subject, features(len(batch), subject.in_channels), edges, **graphs)
        # The estimate gets a copy of the edges, so that the step must build its own tables.
        estimate = subject.estimate_cost(sizes, edges.clone(), grad=grad).memory
    else:
        call = partial(subject, tensor(subject.in_order, subject.in_channels))
        estimate = subject.estimate_cost(sizes, grad=grad, input_grad=input_grad).memory

    def step() -> None:
        with torch.set_grad_enabled(grad):
            out = call()
            if grad:
                (out.values if isinstance(out, GraphTensor) else out).square().sum().backward()

    return step, estimate


def _bytes_in_refusal(call: Callable[[], object]) -> int:
    """Return the memory that a function says it needs, when it may have none."""
    try:
        with set_limits(memory=1):
            call()
    except ValueError as error:
        ((number, unit),) = re.findall(r"needs about (\S+) (\w+) of memory", str(error))
        return int(float(number) * 1000 ** ["bytes", "kB", "MB", "GB"].index(unit))
    raise AssertionError("the call has no size guard")


def measure(case: Case, grad: bool, gigabytes: float) -> tuple[int, float]:
    """Return the peak in bytes, and the estimate over it."""
    torch.manual_seed(0)
    subject = case.build()
    step, estimate = prepare(subject, [case.nodes] * 8, grad, case.degree)
    step()  # Loads the libraries and the kernels.
    count = max(round(8 * gigabytes * 1e9 / estimate), 1)
    step, estimate = prepare(subject, [case.nodes] * count, grad, case.degree)
    peak = peak_growth(step, "cpu")
    return peak, estimate / peak


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.estimates", description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2.5, help="each call's estimate")
    parser.add_argument("--backend", choices=["auto", "torch"], default="auto")
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    args = parser.parse_args()
    print("| call | nodes | inference, MB | estimate / that | training, MB | estimate / that |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    with set_backend(args.backend), set_limits(work=inf):
        for each in (each for each in CASES if args.only in each.name):
            cells = [f"`{each.name}`", str(each.nodes)]
            for grad in (False, True):
                peak, ratio = measure(each, grad, args.gigabytes)
                missed = "" if LOWEST <= ratio <= HIGHEST else " **missed**"
                cells += [f"{peak / 1e6:,.0f}", f"{ratio:.2f}{missed}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
