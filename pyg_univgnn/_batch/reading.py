"""Check the ids of a batch and number its graphs: the one step whose result depends on data."""

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor

from pyg_univgnn._batch import arguments
from pyg_univgnn._batch.batch_scope import fill_in_batch
from pyg_univgnn._batch.graphs import Edges, Graphs, Numbering, numbering_like
from pyg_univgnn._batch.support import Supports
from pyg_univgnn._batch.tables import Recent, check_unchanged, ids_of, mirror_of
from pyg_univgnn._batch.tracing import is_traced, refuse_capture, register
from pyg_univgnn._batch.transfer import Ids

_LIBRARIES = "pyg_univgnn", "torch", "torch_geometric"

MOST_KEPT_EDGES = 2**22
"""In inference on a CPU, the tables of more edges last for one call. They take about a gigabyte,
which would otherwise add to the peak of whatever runs next, such as a wrapped convolution."""

Counts = tuple[int | None, int | None]
"""``batch_size`` and ``num_nodes``."""


_recent_edges: Recent[Edges] = Recent()
_recent_supports: Recent[Supports] = Recent()


def read_edges(
    name: str,
    index: Tensor,
    batch: object,
    batch_size: object,
    num_nodes: object,
    guess: bool = False,
    dense: bool = False,
    owner: object = None,
) -> Edges:
    """Return the tuples ``index [k, E]`` and their graphs, once the host has checked the ids.

    With ``guess``, compiled code that has no ``batch`` asks ``using_batch`` each time that it runs.
    ``dense`` says that all tuples of the nodes will be stored. The result is cached for as long as
    ``owner`` lives, by default ``index``.
    """
    batch = None if batch is None else arguments.check_integers("batch", batch)
    counts = arguments.check_counts(batch_size, num_nodes)
    if not is_traced():
        return _checked(name, index, batch, counts, dense, index if owner is None else owner)
    index, *tables = _read(name, index, batch, *counts, guess, dense)
    return Edges(index, Graphs(Numbering(*tables)))


def supports_of(ids: Ids, num_nodes: int, device: torch.device) -> Supports:
    """Return the local pairs that all cached edges with these ids share, whatever their batch."""
    return _recent_supports.get([ids], (num_nodes, device), Supports)


def _checked(
    name: str, index: Tensor, batch: Tensor | None, counts: Counts, dense: bool, owner: object
) -> Edges:
    refuse_capture()
    arguments.check_devices(name, index, batch=batch)
    tuples, graph_ids = mirror_of(index), None if batch is None else mirror_of(batch)

    def build() -> Edges:
        numbered = arguments.check_graphs(name, tuples.ids, graph_ids, *counts, dense)
        graphs = Graphs.of(*numbered, index.device, batch)
        ids = tuples.to(index.device)  # A copy, as the caller may change their tensor.
        torch._dynamo.mark_static(ids, 0)  # Or a compiler would tie the order to any equal size.
        return Edges(ids, graphs, supports_of(tuples.ids, graphs.num_rows(1), index.device))

    arrays = [tuples.ids] if graph_ids is None else [tuples.ids, graph_ids.ids]
    is_passing = index.is_cpu and index.size(1) > MOST_KEPT_EDGES and not torch.is_grad_enabled()
    edges = _recent_edges.get(arrays, (index.device, counts), build, None if is_passing else owner)
    check_unchanged(index, edges.index)
    if batch is not None:
        check_unchanged(batch, edges.graphs.batch)
    return edges


def tuples_in(graphs: Graphs, name: str, index: Tensor) -> Tensor:
    """Return a copy of ``index``, once each column is known to be nodes of one of the graphs."""
    if is_traced():
        return read_edges(name, index, graphs.batch, graphs.batch_size, None).index
    refuse_capture()
    arguments.check_devices("the tensor", graphs.batch, **{name: index})
    arguments.check_natural(name, (mirror := mirror_of(index)).ids)
    arguments.check_within_graphs(name, mirror.ids, ids_of(graphs.batch), graphs.batch_size)
    check_unchanged(index, copy := mirror.to(index.device))
    return copy


def without_seed_count(batch: object, batch_size: int | None) -> int | None:
    """Return ``batch_size``, or None if it is a ``NeighborLoader``'s count of seed nodes."""
    counts_seeds = batch is None and arguments.check_counts(batch_size, None)[0] != 1
    return None if counts_seeds else batch_size


def warn(message: str) -> None:
    """Warn at the caller's line: the first that is neither in this package nor in torch or PyG."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def _run(name: str, index: Tensor, batch: Any, *options: Any) -> list[Tensor]:
    """Return the checked ``index``, and then the tensors of its graphs' :class:`Numbering`."""
    batch_size, num_nodes, guess, dense = options
    if guess:
        batch, batch_size = fill_in_batch(_run, index, batch, batch_size, num_nodes)
        batch_size = without_seed_count(batch, batch_size)
    # A compiler refills its buffers unseen, so the caches must not know them by identity.
    aliases = index.detach(), None if batch is None else batch.detach()
    edges = _checked(name, *aliases, arguments.check_counts(batch_size, num_nodes), dense, index)
    tables = edges.index, *edges.graphs.unmerged().numbering
    return [table.clone(memory_format=torch.contiguous_format) for table in tables]


def _shape(name: str, index: Tensor, batch: Tensor | None, *options: Any) -> list[Tensor]:
    batch_size, num_nodes, *_ = options
    unknown = torch.library.get_ctx().new_dynamic_size
    num_graphs = unknown() if batch is None or batch_size is None else batch_size
    if num_nodes is None:
        num_nodes = unknown() if batch is None else batch.size(0)
    ids = index.new_empty(index.shape, dtype=torch.long)
    return [ids, *numbering_like(index, num_nodes, num_graphs)]


_read = register(
    "read(str name, Tensor index, Tensor? batch, SymInt? batch_size, SymInt? num_nodes, "
    "bool guess, bool warns) -> Tensor[]",
    _run,
    _shape,
)
