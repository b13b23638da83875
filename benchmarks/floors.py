"""The work that no way of computing a layer or a model can avoid."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
import torch_geometric
from torch import Tensor
from torch.nn import Module

from benchmarks.measure import Contender
from pyg_univgnn.nn import GraphInput, PairBranch

IN_CACHE_ENTRIES = 2**20
"""The fastest for each entry, of the powers of two up to it, and so the hardest floor."""

LAUNCH_ENTRIES = 2**25
"""Off the CPU, a small buffer would time the launches, and make the floor easy."""

MOST_ROWS = 2**20
"""A longer product goes in parts, or the floor's buffers would not fit beside the model's."""


class Product(NamedTuple):
    """One call of a ``Linear``."""

    rows: int
    in_channels: int
    out_channels: int
    input_grad: bool = True
    trains: bool = True


def sigmoid_pass(entries: int) -> Contender:
    """``torch.sigmoid``, forward only, on one buffer that stays in a CPU's cache."""
    length = min(entries, IN_CACHE_ENTRIES if torch.empty(0).is_cpu else LAUNCH_ENTRIES)
    source, target = torch.randn(2, length)
    passes, rest = divmod(entries, length)
    buffers = [(source, target)] * passes + [(source[:rest], target[:rest])] * (rest > 0)
    return Contender(lambda: [torch.sigmoid(x, out=out) for x, out in buffers], role="floor")


def record_products(model: Module, run: Callable[[], object]) -> list[Product]:
    """Hooks can take a model off its fastest path, so none outlives the call."""
    kinds = torch.nn.Linear, torch_geometric.nn.Linear
    linears = {each: name for name, each in model.named_modules() if isinstance(each, kinds)}
    products, unseen = [], dict(linears)

    def record(linear: Module, inputs: tuple[Tensor, ...], out: Tensor) -> None:
        unseen.pop(linear, None)
        x = inputs[0]
        shape = x.shape[:-1].numel(), x.size(-1), out.size(-1)
        products.append(Product(*shape, x.requires_grad, out.requires_grad))

    def record_branch(branch: PairBranch, inputs: tuple[GraphInput, ...], out: Tensor) -> None:
        """The branch reads the weights of its maps, and never calls them."""
        graph = inputs[0]
        rows = {branch.lin_nodes: len(out), branch.lin_edges: graph.edge_index.size(1)}
        rows |= {branch.lin_paths: int(graph.row_lengths().sum()), branch.lin_out: len(out)}
        input_grads = {branch.lin_nodes: graph.x.requires_grad, branch.lin_out: out.requires_grad}
        for linear in branch.children():
            if linear in linears:
                unseen.pop(linear, None)
                shape = rows[linear], linear.in_channels, linear.out_channels
                products.append(Product(*shape, input_grads.get(linear, False), out.requires_grad))

    branches = [each for each in model.modules() if isinstance(each, PairBranch)]
    hooks = [linear.register_forward_hook(record) for linear in linears]
    hooks += [branch.register_forward_hook(record_branch) for branch in branches]
    try:
        run()
    finally:
        for hook in hooks:
            hook.remove()
    if unseen:
        raise RuntimeError(f"no hook saw {', '.join(unseen.values())}, so the floor would be low")
    return products


def matrix_products(products: Sequence[Product]) -> Contender:
    """Forward and backward, with no bias, in buffers that are allocated once and shared."""
    products = [
        each._replace(rows=min(each.rows - first, MOST_ROWS))
        for each in products
        for first in range(0, each.rows, MOST_ROWS)
    ]
    entries = max(max(rows * a, rows * b, a * b) for rows, a, b, *_ in products)
    inputs, weights, grads, results = torch.randn(4, entries)

    def operands(product: Product) -> Iterable[tuple[Tensor, Tensor]]:
        rows, a, b, input_grad, trains = product
        x, weight, grad = _matrix(inputs, rows, a), _matrix(weights, b, a), _matrix(grads, rows, b)
        return [(x, weight.T), (grad.T, x), (grad, weight)][: 2 + input_grad if trains else 1]

    calls = [
        (left, right, _matrix(results, left.size(0), right.size(1)))
        for product in products
        for left, right in operands(product)
    ]
    return Contender(lambda: [torch.mm(a, b, out=out) for a, b, out in calls], role="floor")


def _matrix(buffer: Tensor, rows: int, columns: int) -> Tensor:
    return buffer[: rows * columns].view(rows, columns)
