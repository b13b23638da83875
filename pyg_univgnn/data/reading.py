"""Check the ids of a batch and number its graphs: the one step whose result depends on data."""

import inspect
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_univgnn.data import arguments
from pyg_univgnn.data.batch_scope import fill_in_batch
from pyg_univgnn.data.graphs import Edges, Graphs, Numbering, numbering_like
from pyg_univgnn.data.tables import Latest, alike, ids_of, mirror_of, table
from pyg_univgnn.data.tracing import is_traced, register

_LIBRARIES = "pyg_univgnn", "torch", "torch_geometric"
_latest: Latest[Edges] = Latest()


def read_edges(
    name: str,
    index: Tensor,
    batch: Any,
    batch_size: Any,
    num_nodes: Any,
    guess: bool = False,
    remember: bool = True,
    warns: bool = True,
) -> Edges:
    """The ids are checked on the host, so a device waits only if they have no mirror there yet.

    With ``guess``, traced code that has no ``batch`` looks for one each time that it runs, and
    if it finds none, ``warns`` of a forgotten one.
    """
    batch = None if batch is None else arguments.check_integers("batch", batch)
    counts = arguments.check_counts(batch_size, num_nodes)
    if not is_traced():
        return _checked(name, index, batch, *counts, remember=remember)
    index, *tables = _read(name, index, batch, *counts, guess, warns)
    return Edges(index, Graphs(Numbering(*tables)))


def _checked(
    name: str, index: Tensor, batch: Tensor | None, *counts: int | None, remember: bool = True
) -> Edges:
    arguments.check_devices(name, index, batch=batch)
    tuples, owners = mirror_of(index), None if batch is None else mirror_of(batch)

    def build() -> Edges:
        graphs = Graphs.of(*arguments.check_graphs(name, tuples.ids, owners, *counts), index.device)
        ids = tuples.to(index.device)  # The caller may change theirs.
        torch._dynamo.mark_static(ids, 0)  # The order. A compiler would tie it to any equal size.
        return Edges(ids, graphs)

    arrays = [tuples.ids] if owners is None else [tuples.ids, owners.ids]
    return _latest.get(arrays, (index.device, counts), build) if remember else build()


def tuples_in(graphs: Graphs, name: str, index: Tensor) -> Tensor:
    """``index``, once each of its columns is known to be nodes of one of the graphs."""
    if is_traced():
        return read_edges(name, index, graphs.batch, graphs.batch_size, None).index
    arguments.check_devices("the tensor", graphs.batch, **{name: index})
    arguments.check_natural(name, ids := mirror_of(index).ids)
    arguments.check_within_graphs(name, ids, ids_of(graphs.batch), graphs.batch_size)
    return alike(index.long(), index)


def without_seed_count(batch: Any, batch_size: Any) -> Any:
    """A ``NeighborLoader``'s ``batch_size`` counts its seed nodes, and PyG's models ignore it."""
    is_seeds = batch is None and arguments.check_counts(batch_size, None)[0] != 1
    return None if is_seeds else batch_size


def warn_if_collated(is_collated: bool) -> None:
    if is_collated:
        warn(
            "batch is None, so all nodes are treated as one graph, but edge_index looks like "
            "several collated graphs. Pass batch=data.batch, or a batch of zeros for one graph. "
            "If a container does not hand batch on, call it inside `with using_batch(batch):`."
        )


def warn(message: str) -> None:
    """Point at the first line that is neither in this package nor in torch or PyG."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def _run(name: str, index: Tensor, batch: Any, *options: Any) -> Any:
    batch_size, num_nodes, guess, warns = options
    if guess and batch is None:
        batch, batch_size = fill_in_batch(_run, batch_size, num_nodes)
        batch_size = without_seed_count(batch, batch_size)
    # A compiler refills its buffers unseen, so the caches must not know them by identity.
    given = index.detach(), None if batch is None else batch.detach()
    edges = _checked(name, *given, *arguments.check_counts(batch_size, num_nodes))
    if guess and warns and batch is None and batch_size is None:
        warn_if_collated(looks_collated(edges))
    tables = edges.index, *edges.graphs.unmerged().numbering
    return [each.clone(memory_format=torch.contiguous_format) for each in tables]


def _shape(name: str, index: Tensor, batch: Any, batch_size: Any, num_nodes: Any, *_: bool) -> Any:
    unknown = torch.library.get_ctx().new_dynamic_size
    count = unknown() if batch is None or batch_size is None else batch_size
    if num_nodes is None:
        num_nodes = unknown() if batch is None else batch.size(0)
    ids = index.new_empty(index.shape, dtype=torch.long)
    return [ids, *numbering_like(index, num_nodes, count)]


_read = register(
    "read(str name, Tensor index, Tensor? batch, SymInt? batch_size, SymInt? num_nodes, "
    "bool guess, bool warns) -> Tensor[]",
    _run,
    _shape,
)


@table
def looks_collated(edges: Edges) -> bool:
    """Whether the node ids fall into several runs with edges inside and none between."""
    num_nodes = len(edges.graphs.batch)
    index = ids_of(edges.index)
    low, high = (np.bincount(ends, minlength=num_nodes) for ends in (index.min(0), index.max(0)))
    spanned = (low - high).cumsum() > 0
    return int((spanned[:-1] & ~spanned[1:]).sum()) > 1
