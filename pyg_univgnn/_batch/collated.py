"""Refuse to take several collated graphs for one, where the caller has left ``batch`` out.

A compiler drops an operator whose result is unused. So in traced code the check is an operator that
returns the graphs' tensors, and the caller must go on with those.
"""

import numpy as np
from torch import Tensor

from pyg_univgnn._batch import batch_scope
from pyg_univgnn._batch.graphs import Edges, Graphs, Numbering
from pyg_univgnn._batch.support import Support
from pyg_univgnn._batch.tables import ids_of, table
from pyg_univgnn._batch.tracing import is_traced, register

_ADVICE = (
    "Pass batch=data.batch, or batch=None if this is one graph. If a container does not hand batch "
    "on, call it inside `with using_batch(data.batch):`"
)


def confirm_one_graph(graphs: Graphs, joined: Edges | Support | None = None) -> Graphs:
    """Return the graphs to go on with, in a step that looks at a whole graph.

    If the nodes are only assumed to be one graph, then ``graphs.edges``, or else the tuples of
    ``joined``, must not look like several.
    """
    joined = joined if graphs.edges is None else graphs.edges
    if not graphs.is_assumed or joined is None:
        return graphs
    if not is_traced():
        _check_once(joined)
        return graphs
    return _after_check(graphs, joined.index)


def require_batch(graphs: Graphs) -> Graphs:
    """Return the graphs of some points, which need ``batch`` since no edges can stand in for it."""
    if not graphs.is_assumed:
        return graphs
    if batch_scope.is_block_known():
        _check(None)
    return _after_check(graphs, None)


def _after_check(graphs: Graphs, index: Tensor | None) -> Graphs:
    key, batch = _confirm(index, graphs.key, graphs.batch, not batch_scope.is_block_known())
    return Graphs(Numbering(key, batch, *graphs.numbering[2:]))


@table
def _check_once(joined: Edges | Support) -> bool:
    _check(joined.index)
    return True  # The cache takes None for a miss.


def _check(index: Tensor | None) -> None:
    """Raise an error if the node ids fall into runs with edges inside and none between."""
    if index is None:
        raise ValueError(f"batch is left out, and pos may hold several graphs. {_ADVICE}")
    ids = ids_of(index)
    bound = int(ids.max(initial=0)) + 1
    opened, closed = (np.bincount(ends, minlength=bound) for ends in (ids.min(0), ids.max(0)))
    spanned = (opened - closed).cumsum() > 0  # Whether an edge passes from each id to a higher one.
    if (runs := np.count_nonzero(spanned[:-1] & ~spanned[1:])) > 1:
        raise ValueError(
            f"batch is left out, but the edges look like {runs} collated graphs, which would be "
            f"mixed. {_ADVICE}"
        )


def _run(index: Tensor | None, sizes: Tensor, batch: Tensor, guess: bool) -> tuple[Tensor, Tensor]:
    """Return copies of the tensors. ``guess`` is as in :func:`reading.read_edges`."""
    if not (guess and batch_scope.supplies_batch()):
        _check(index)
    return sizes.clone(), batch.clone()


_confirm = register(
    "confirm(Tensor? index, Tensor sizes, Tensor batch, bool guess) -> (Tensor, Tensor)",
    _run,
    lambda index, sizes, batch, _: (sizes.new_empty(sizes.shape), batch.new_empty(batch.shape)),
)
