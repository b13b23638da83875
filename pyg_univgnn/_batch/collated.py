"""Refuse to take several collated graphs for one, where the caller has left ``batch`` out."""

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
    """The graphs to go on with, in a step that looks at a whole graph.

    If they are only assumed to be one, their edges, or else the tuples of ``joined``, must not look
    like several. In traced code, whatever uses the result waits for that check.
    """
    joined = joined if graphs.edges is None else graphs.edges
    if not graphs.is_assumed or joined is None:
        return graphs
    if not is_traced():
        _check_once(joined)
        return graphs
    return _after_check(graphs, joined.index)


def require_batch(graphs: Graphs) -> Graphs:
    """The same for points, which have no edges to show whether they are one graph."""
    if not graphs.is_assumed:
        return graphs
    if batch_scope.is_known():
        _check(None)
    return _after_check(graphs, None)


def _after_check(graphs: Graphs, index: Tensor | None) -> Graphs:
    key, batch = _confirm(index, graphs.key, graphs.batch, not batch_scope.is_known())
    return Graphs(Numbering(key, batch, *graphs.numbering[2:]))


@table
def _check_once(joined: Edges | Support) -> bool:
    _check(joined.index)
    return True


def _check(index: Tensor | None) -> None:
    """Collated node ids fall into runs that have edges inside and none between."""
    if index is None:
        raise ValueError(f"batch is left out, and pos may hold several graphs. {_ADVICE}")
    ids = ids_of(index)
    bound = int(ids.max(initial=0)) + 1
    low, high = (np.bincount(ends, minlength=bound) for ends in (ids.min(0), ids.max(0)))
    spanned = (low - high).cumsum() > 0  # Whether an edge passes from each id to a higher one.
    if (runs := int((spanned[:-1] & ~spanned[1:]).sum())) > 1:
        raise ValueError(
            f"batch is left out, but the edges look like {runs} collated graphs, which would be "
            f"mixed. {_ADVICE}"
        )


def _run(index: Tensor | None, sizes: Tensor, batch: Tensor, guess: bool) -> tuple[Tensor, Tensor]:
    """With ``guess``, compiled code may be running inside ``using_batch``."""
    if not (guess and batch_scope.supplies_batch()):
        _check(index)
    return sizes.clone(), batch.clone()


_confirm = register(
    "confirm(Tensor? index, Tensor sizes, Tensor batch, bool guess) -> (Tensor, Tensor)",
    _run,
    lambda index, sizes, batch, _: (sizes.new_empty(sizes.shape), batch.new_empty(batch.shape)),
)
