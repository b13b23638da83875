"""Compare the size limit's estimate with the rise in resident memory. Needs Linux with glibc."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch_geometric.nn import MessagePassing

from benchmarks.measure import peak_growth
from pyg_univgnn import GraphTensor, nn

LOWEST, HIGHEST = 1, 2.5

MODULES = {
    "EquivariantLinear": (partial(nn.EquivariantLinear, 32, 32), (800, 1600)),
    "UniversalLayer, order 3": (partial(nn.UniversalLayer, 8, 32, 8, order=3), (500, 1000)),
    "KroneckerLayer": (partial(nn.KroneckerLayer, 8, 32, 8, out_order=1), (550, 1100)),
    "UniversalConv, order 2": (partial(nn.UniversalConv, 8, 32), (900, 1800)),
    "UniversalConv, order 3": (partial(nn.UniversalConv, 8, 32, order=3), (400, 800)),
    "UniversalGNN": (partial(nn.UniversalGNN, 8, 32, 8), (900, 1800)),
    "KroneckerGNN": (partial(nn.KroneckerGNN, 8, 32, 4), (550, 1100)),
    "PPGN": (partial(nn.PPGN, 8, 32, 4), (550, 1100)),
    "IGN": (partial(nn.IGN, 8, 32, 4), (600, 1200)),
}
"""Each with the nodes of two graphs."""


def prepare(
    module: torch.nn.Module,
    sizes: Sequence[int],
    grad: bool,
    degree: int = 4,
    input_grad: bool = True,
) -> tuple[Callable[[], None], int]:
    """A step on random graphs whose index tables are not yet built, and the bytes estimated."""
    batch = torch.repeat_interleave(torch.tensor(sizes))
    like = {"dtype": next(module.parameters()).dtype, "requires_grad": input_grad}
    if isinstance(module, MessagePassing):
        spans = zip(sizes, accumulate(sizes, initial=0), strict=False)
        edges = [first + torch.randint(n, (2, n * min(degree, n))) for n, first in spans]
        x, edge_index = torch.randn(len(batch), module.in_channels, **like), torch.cat(edges, 1)
        cost = module.estimate_cost(sizes, edge_index.clone(), grad=grad)  # Its tables go with it.
        graphs = {} if isinstance(module, nn.KroneckerConv) else {"batch": batch}
        if getattr(module, "level", None) == "link":
            graphs["edge_label_index"] = torch.arange(len(batch)).expand(2, -1)
        call = partial(module, x, edge_index, **graphs)
    else:
        dense = [torch.randn(*[n] * module.in_order, module.in_channels) for n in sizes]
        x = GraphTensor.from_list(dense)
        cost = module.estimate_cost(sizes, grad=grad, input_grad=input_grad)
        call = partial(module, x.with_values(torch.randn(x.values.shape, **like)))

    def step() -> None:
        with torch.set_grad_enabled(grad):
            out = call()
            if grad:
                (out.values if isinstance(out, GraphTensor) else out).square().sum().backward()

    return step, cost.memory


def main() -> None:
    argparse.ArgumentParser("python -m benchmarks.estimates", description=__doc__).parse_args()
    print("| module | nodes | inference, MB | estimate / that | training, MB | estimate / that |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for name, (make, sizes) in MODULES.items():
        torch.manual_seed(0)
        module = make()
        prepare(module, [20], grad=True)[0]()  # Loads the libraries and the kernels.
        for n in sizes:
            cells = [name, f"{n:,}"]
            for grad in (False, True):
                step, estimate = prepare(module, [n], grad)
                ratio = estimate / (peak := peak_growth(step, "cpu"))
                missed = "" if LOWEST <= ratio <= HIGHEST else " **missed**"
                cells += [f"{peak / 1e6:,.0f}", f"{ratio:.2f}{missed}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
