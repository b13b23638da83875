"""Compare a function's outputs with those that a symmetry demands."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_univgnn._algebra.options import check_choice, check_count
from pyg_univgnn.tensor import GraphTensor
from pyg_univgnn.testing.samples import Relabelling, Sample, permute, read_sample

Graphs: TypeAlias = Data | Sequence[Data] | GraphTensor


class _Output(NamedTuple):
    graphs: Sequence[Tensor]
    """The part of the output that belongs to each graph."""
    level: str
    axes: int
    """How many leading axes of a graph's part run over its nodes or its edges."""


def assert_equivariant(
    function: Callable[..., Any],
    data: Graphs,
    *,
    level: str | None = None,
    tolerance: float | None = None,
    trials: int = 5,
    seed: int = 0,
) -> None:
    """Raise an ``AssertionError`` unless the output follows a reordering of nodes and edges.

    Args:
        function: A module in ``eval()`` mode, or any function. It gets the attributes of the
            batch that it names, such as ``x``, ``edge_index``, ``batch`` and ``batch_size``, or
            the whole batch if it takes one other argument. It returns a tensor or a
            ``GraphTensor``.
        data: A ``Data``, a ``Batch``, a list of ``Data``, or a ``GraphTensor``.
        level: Whether a tensor has a row for each ``"graph"``, ``"node"`` or ``"edge"``. It is
            needed only if the number of rows does not tell.
        tolerance: The largest difference, as a share of how much the outputs typically vary. By
            default about 1e-4 for float32 and 1e-9 for float64.
        trials: How many random relabellings to try.
        seed: For those. Torch's own random state is left alone.

    >>> from torch_geometric.datasets import FakeDataset
    >>> from pyg_univgnn.nn import UniversalConv
    >>> assert_equivariant(UniversalConv(4, 8), FakeDataset(3, 10, num_channels=4))
    """
    sample = read_sample(data)
    if max(sample.sizes, default=0) < 2:
        raise ValueError("data has no graph of two or more nodes, so there is nothing to relabel")
    before, generator = _reference(function, sample, level), torch.Generator().manual_seed(seed)
    for _ in range(check_count("trials", trials, 1)):
        relabellings = [
            Relabelling(*(_shuffle(count, generator) for count in counts))
            for counts in zip(sample.sizes, sample.edge_counts, strict=True)
        ]
        expected = [
            permute(part, edges if before.level == "edge" else nodes, before.axes)
            for part, (nodes, edges) in zip(before.graphs, relabellings, strict=True)
        ]
        after = _run(function, sample.relabelled(relabellings), before.level)
        fault = "is not equivariant: with nodes and edges reordered"
        _compare(after.graphs, expected, tolerance, fault)


def assert_batch_independent(
    function: Callable[..., Any],
    data: Graphs,
    *,
    level: str | None = None,
    tolerance: float | None = None,
) -> None:
    """Raise an ``AssertionError`` unless each graph's output in the batch is its output alone.

    The arguments are those of :func:`assert_equivariant`. Graphs of different sizes also show
    padding that leaks.

    >>> from torch_geometric.datasets import FakeDataset
    >>> from pyg_univgnn.nn import KroneckerConv
    >>> assert_batch_independent(KroneckerConv(4, 8), FakeDataset(3, 10, num_channels=4))
    """
    sample = read_sample(data)
    if sum(n > 0 for n in sample.sizes) < 2:
        raise ValueError("data has fewer than two graphs with nodes, so none has a batch-mate")
    together = _reference(function, sample, level)
    alone = [
        _run(function, sample.alone(graph), together.level).graphs[0]
        for graph in range(len(sample.sizes))
    ]
    _compare(alone, together.graphs, tolerance, "depends on batch-mates: in a batch of its own")


def _shuffle(count: int, generator: torch.Generator) -> Tensor:
    """Return a random permutation, but never the identity where there is another."""
    while True:
        permutation = torch.randperm(count, generator=generator, device="cpu")
        if count < 2 or (permutation.diff() < 0).any():
            return permutation


def _reference(function: Callable[..., Any], sample: Sample, level: str | None) -> _Output:
    """Return the output, once it is known to be finite, repeatable and not empty."""
    output = _run(function, sample, level)
    if not any(part.numel() for part in output.graphs):
        raise ValueError("the output is empty, so there is nothing to compare")
    if not all(part.isfinite().all() for part in output.graphs):
        raise AssertionError("the output holds NaN or infinity")
    again = _run(function, sample, output.level).graphs
    _compare(again, output.graphs, None, "is random (call eval() to stop dropout): run again")
    return output


def _run(function: Callable[..., Any], sample: Sample, level: str | None) -> _Output:
    """Return the function's output, split by graph. Its rows tell the level if that is None."""
    output = sample.feed(function)
    if isinstance(output, GraphTensor):
        return _Output([part.detach() for part in output.to_list()], "node", output.order)
    if not isinstance(output, Tensor):
        raise TypeError(
            f"function returned a {type(output).__name__}, expected a tensor or a GraphTensor; "
            f"wrap it in a function that picks one"
        )
    output = torch.atleast_1d(output.detach())
    if level == "graph" and len(sample.sizes) == 1:
        output = output.reshape(1, -1)  # The function may have squeezed its one row.
    rows = {"graph": [1] * len(sample.sizes), "node": sample.sizes, "edge": sample.edge_counts}
    levels = list(rows) if level is None else [check_choice("level", level, rows)]
    fitting = [name for name in levels if sum(rows[name]) == len(output)]
    if len(fitting) != 1:
        counts = ", ".join(f"{sum(rows[name])} {name}s" for name in levels)
        raise ValueError(
            f"the output has {len(output)} rows, for {counts}; expected a row for each graph, "
            f"node or edge, and level= to say which if two counts are equal"
        )
    (level,) = fitting
    if level == "graph":
        return _Output(output.reshape(len(output), -1).split(1), level, 0)
    return _Output(output.split(rows[level]), level, 1)


def _compare(
    actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float | None, fault: str
) -> None:
    dtype = expected[0].dtype
    eps = torch.finfo(dtype).eps if dtype.is_floating_point else 0.0
    tolerance = eps**0.57 if tolerance is None else tolerance
    # The tolerance is a share of how the outputs vary, not of their size. Otherwise an offset, or
    # one large column, would excuse more than its own rounding.
    rounding = min(64 * eps, tolerance)
    slack = tolerance * _variation(expected, rounding)
    for graph, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
        about = f"the function {fault}, the output for graph {graph}"
        if found.shape != wanted.shape:
            raise AssertionError(f"{about} has shape {list(found.shape)}, not {list(wanted.shape)}")
        found, wanted = found.cpu().double(), wanted.cpu().double()
        if (wrong := ~found.isclose(wanted, rounding, slack)).any():
            raise AssertionError(
                f"{about} differs by {(found - wanted)[wrong].abs().max():.3g}, where outputs "
                f"vary by {_variation(expected, rounding):.3g}. If that is only rounding, check in "
                f"float64 or raise tolerance"
            )


def _variation(parts: Sequence[Tensor], rounding: float) -> float:
    """Return the median distance of an entry from its column's median, or else from zero."""
    columns = parts[0].size(-1) if parts[0].dim() > 1 else 1
    entries = torch.cat([part.reshape(-1, columns) for part in parts]).cpu().double()
    distances = (entries - entries.median(0).values).abs()
    for sizes in (distances[distances > rounding * entries.abs()], entries[entries != 0].abs()):
        if len(sizes):
            return float(sizes.median())
    return 0.0
