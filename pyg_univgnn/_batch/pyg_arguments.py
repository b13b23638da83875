"""The one place where PyG's arguments are checked and tidied."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex

from pyg_univgnn._algebra.options import LAZY
from pyg_univgnn._batch import arguments
from pyg_univgnn._batch.adjacency import check_pairs, is_adjacency, read_adjacency
from pyg_univgnn._batch.batch_scope import LEFT_OUT, BatchVector, fill_in_batch, is_block_known
from pyg_univgnn._batch.bipartite import read_sides
from pyg_univgnn._batch.collated import confirm_one_graph
from pyg_univgnn._batch.graphs import Edges, Graphs
from pyg_univgnn._batch.nodes import as_dense, check_nodes, is_pair, nodes_of, one_side
from pyg_univgnn._batch.reading import read_edges, without_seed_count
from pyg_univgnn._batch.support import Support
from pyg_univgnn._batch.tracing import is_traced, refuse_onnx


@dataclass(frozen=True)
class SparseBatch:
    """PyG's arguments after checking. Absent features have no columns."""

    edges: Edges
    x: Tensor  # [*signals, N, channels]
    edge_weight: Tensor  # [E]
    edge_attr: Tensor  # [E, edge_dim]
    signals: torch.Size
    """The leading axes that ``x`` came with, and perhaps ``edge_attr``."""
    support: Support | None = None
    """The local pairs, for a module that keeps only those."""
    is_weighted: bool = True
    """Whether weights were given. If not they are ones, and what they yield can be cached."""
    is_unbatched: bool = False
    """Whether no ``batch`` gave the number of nodes. In traced code, it is false."""
    is_assumed: bool = False
    """Whether it is one graph only because ``batch`` was left out."""
    num_targets: int | None = None
    """For a bipartite graph, how many of the first nodes are its targets. Its edges come twice."""

    @property
    def graphs(self) -> Graphs:
        return self.edges.graphs

    @property
    def callers_graphs(self) -> Graphs:
        """The graphs of a tensor that goes to the caller, whose later steps may need ``batch``."""
        return self.graphs.marked(self.is_assumed, None if self.support is None else self.edges)

    def confirmed(self) -> "SparseBatch":
        """Return the batch for a reader of whole graphs, which refuses a forgotten ``batch``."""
        graphs = confirm_one_graph(self.callers_graphs, self.edges)
        return self.on(graphs) if is_traced() else self

    def on(self, graphs: Graphs) -> "SparseBatch":
        """Return the batch with the graphs that a check has returned."""
        if graphs is self.graphs:
            return self
        return replace(self, edges=Edges(self.edges.index, graphs))

    def num_rows(self) -> int:
        """Return the number of rows of the tensor of pairs, or of tuples, that holds the edges."""
        return (self.support or self.graphs).num_rows(self.edges.order)

    def edge_rows(self) -> Tensor:
        """Return each edge's row in that tensor."""
        return self.edges.rows(self.support)

    def reverse_rows(self) -> Tensor:
        """Return for each edge (i, j) the row of (j, i)."""
        return self.edges.reverse_rows(self.support)

    def edge_features(self) -> Tensor:
        """Return ``edge_weight`` and ``edge_attr`` side by side, as ``[E, 1 + edge_dim]``."""
        return torch.cat([self.edge_weight.unsqueeze(1), self.edge_attr], dim=1)


def check_pyg(
    reader: object,
    x: Any,
    edge_index: Any,
    edge_weight: Any,
    edge_attr: Any,
    batch: BatchVector,
    batch_size: int | None,
    *,
    num_nodes: int | None = None,
    size: tuple[int | None, int | None] | None = None,
    edge_dim: int | None = None,
    dtype: torch.dtype | None = None,
    hyperedges: bool = False,
    signals: bool = False,
    third_is_weight: bool = False,
    dense: bool = True,
    takes_batch: bool = True,
    sparse_x: bool = False,
    takes_weights: bool = True,
    two_sides: int | None = None,
    is_reversed: bool = False,
) -> SparseBatch:
    """Return the checked arguments of the layer ``reader``.

    Args:
        edge_dim: The reader's. It only settles input that does not show its own width.
        dtype: What the features are cast to; by default the widest dtype among them.
        hyperedges: Whether ``edge_index`` may be ``[k, E]``.
        signals: Whether ``x`` may have leading axes.
        third_is_weight: Whether a vector of floats in ``edge_attr`` stands for ``edge_weight``.
        dense: Whether the reader stores all tuples of nodes.
        takes_batch: Whether the reader takes the batch of ``using_batch``.
        sparse_x: Whether a sparse ``x`` stays sparse.
        takes_weights: Whether the values of a sparse matrix may stand for ``edge_weight``.
        two_sides: The reader's ``in_channels``, if it takes bipartite graphs.
        is_reversed: Whether messages flow from the second row of ``edge_index`` to the first.
    """
    if traced := is_traced():
        refuse_onnx()
    # First the nodes, and their number as far as x and size show it.
    if is_reversed:
        x, size = x[::-1] if is_pair(x) else x, size and size[::-1]
        if isinstance(edge_index, EdgeIndex):
            size = size or edge_index.sparse_size()[::-1]
    if sides := None if two_sides is None else read_sides(x, edge_index, size, two_sides):
        x, size = sides.x, None
    if (x := one_side(x)) is not None:
        x = check_nodes(x, num_nodes, signals, sparse_x)
        num_nodes = x.size(-2)
        if not x.shape[:-2].numel():
            raise ValueError(f"x has shape {list(x.shape)}, expected at least one signal")
    num_nodes = num_nodes if size is None else nodes_of(size, x)

    # Then the forms that the edges may take.
    is_weight = isinstance(edge_attr, Tensor) and edge_attr.is_floating_point()
    if third_is_weight and edge_weight is None and is_weight and edge_attr.dim() == 1:
        edge_weight, edge_attr = edge_attr, None
    index, values, adj_t = edge_index, None, edge_index if is_adjacency(edge_index) else None
    if adj_t is not None:
        index, values, side = read_adjacency(adj_t, is_square=not sides)
    if adj_t is not None and not sides:
        if num_nodes not in (None, side):
            raise ValueError(
                f"edge_index is a sparse matrix of shape [{side}, {side}], "
                f"expected [{num_nodes}, {num_nodes}]: one row and column for each node of x"
            )
        num_nodes = side

    # Then the batch, which may come from using_batch.
    states_batch = batch is not None and batch is not LEFT_OUT
    if takes_batch:
        batch, batch_size = fill_in_batch(reader, edge_index, batch, batch_size, num_nodes)
    is_assumed = batch is LEFT_OUT and batch_size != 1
    batch = None if batch is LEFT_OUT else batch
    if is_block_known():
        batch_size = without_seed_count(batch, batch_size)
    if batch is None and num_nodes is None:
        num_nodes = _declared_nodes(index)

    # Now the ids can be read.
    index = arguments.check_tuples("edge_index", index, None) if hyperedges else check_pairs(index)
    num_edges, guess = index.size(1), takes_batch and not is_block_known()
    owner = edge_index if adj_t is not None or sides or is_reversed else None
    index = index.flip(0) if is_reversed else index
    index = sides.join(index) if sides else index
    try:
        edges = read_edges("edge_index", index, batch, batch_size, num_nodes, guess, dense, owner)
    except ValueError as error:
        if x is None or x.dim() == 2:
            raise
        # An Embedding makes [N, 1, C] of [N, 1], which reads as signals on one node.
        raise ValueError(
            f"{error}. x has shape {list(x.shape)}, which is read as [..., nodes, channels]; "
            f"if its first axis is the nodes, pass x.flatten(1)"
        ) from None

    # A caller who passed batch by position may have hit the place of an attribute of the edges.
    knows_nodes = batch is not None or num_nodes not in (None, 0)
    suspects = {} if states_batch else {"edge_attr": edge_attr, "edge_weight": edge_weight}
    for name, value in suspects.items():
        if _looks_like_batch(value, edges, knows_nodes, name == "edge_attr" and bool(edge_dim)):
            advice = "pass batch=batch by keyword" if takes_batch else "this layer takes no batch"
            raise TypeError(
                f"{name} holds one integer for each node, as batch does; "
                f"{advice}, or pass {name}.float() if it does describe the edges"
            )

    # Last come the features of the edges, and one dtype for all.
    edge_weight = _check_edge_weight(edge_weight, num_edges)
    leading = torch.Size() if x is None else x.shape[:-2]
    edge_attr = _check_edge_attr(edge_attr, num_edges, leading)
    if values is not None and takes_weights:
        edge_weight, edge_attr = _place_values(values, edge_weight, edge_attr, edge_dim)
    elif edge_dim and edge_attr is None:
        edge_attr = _check_edge_attr(values, num_edges, leading)
    if edge_dim == LAZY and edge_attr is None and not num_edges:
        raise ValueError(
            f"edge_dim is {LAZY}, but these graphs have no edges to take it from; "
            f"pass edge_attr of shape [0, edge_dim], or give edge_dim"
        )
    arguments.check_devices(
        "edge_index", edges.index, x=x, edge_weight=edge_weight, edge_attr=edge_attr
    )
    dtype = dtype or _widest_float([x, edge_attr], edge_weight)

    def tidy(features: Tensor | None, *shape: int) -> Tensor:
        if features is None:
            return torch.ones(shape, dtype=dtype, device=edges.index.device)
        return features.to(dtype)

    weight = tidy(edge_weight, num_edges)
    attr = tidy(edge_attr, num_edges, edge_dim if edge_dim and not num_edges else 0)
    return SparseBatch(
        edges,
        tidy(x, edges.graphs.num_rows(1), 0),
        weight.repeat(2) if sides else weight,
        torch.cat([attr, attr], dim=-2) if sides else attr,
        leading,
        is_weighted=edge_weight is not None,
        is_unbatched=batch is None and batch_size is None and not traced,
        is_assumed=is_assumed,
        num_targets=sides.num_targets if sides else None,
    )


def check_widths(inputs: SparseBatch, in_channels: int, edge_dim: int | None) -> None:
    if inputs.edge_attr.size(-1) == 1 and not edge_dim:
        raise ValueError(
            "edge_attr has 1 channel, expected none; pass it as edge_weight= if it holds weights, "
            "or build the module with edge_dim=1"
        )
    arguments.check_width("x", inputs.x, "in_channels", in_channels)
    arguments.check_width("edge_attr", inputs.edge_attr, "edge_dim", edge_dim or 0)


def check_edge_list(edge_index: Any, num_nodes: int) -> Edges:
    """Return the checked edges of a caller who has no features and no ``batch``."""
    adj_t = edge_index if is_adjacency(edge_index) else None
    index = check_pairs(edge_index if adj_t is None else read_adjacency(adj_t)[0])
    return read_edges("edge_index", index, None, None, num_nodes, owner=adj_t)


def check_set(reader: object, x: Any, batch: Any, batch_size: int | None) -> tuple[Tensor, Graphs]:
    """Return ``x`` and its graphs, for nodes without edges."""
    x = arguments.as_floating(arguments.check_features("x", as_dense(x), None, "element"))
    no_tuples = torch.empty(1, 0, dtype=torch.long, device=x.device)
    return x, read_tuples(reader, "x", no_tuples, batch, batch_size, x.size(0), x)[1]


def read_tuples(
    reader: object,
    name: str,
    index: Tensor,
    batch: Any,
    batch_size: Any,
    num_nodes: Any,
    source: Tensor | None = None,
) -> tuple[Edges, Graphs]:
    """Return the checked entries of a dense tensor, and its graphs as the caller gets them."""
    source = index if source is None else source
    batch, batch_size = fill_in_batch(reader, source, batch, batch_size, num_nodes)
    vector, guess = None if batch is LEFT_OUT else batch, not is_block_known()
    tuples = read_edges(name, index, vector, batch_size, num_nodes, guess, dense=True)
    return tuples, tuples.graphs.marked(batch is LEFT_OUT and batch_size is None)


def check_incidences(
    reader: object,
    x: Any,
    edge_index: Any,
    batch: BatchVector,
    batch_size: int | None,
    num_nodes: int | None,
) -> tuple[Tensor, Graphs, int | None]:
    """Return the ``(node, hyperedge)`` columns, their graphs, and ``num_nodes`` if it is stated."""
    shows_nodes = x is not None or isinstance(batch, Tensor) or num_nodes is not None
    if not shows_nodes and isinstance(edge_index, EdgeIndex):
        num_nodes = edge_index.sparse_size(0)
    incidences = arguments.check_ids("edge_index", check_pairs(edge_index))
    nodes_alone = x, incidences[:1], None, None, batch, batch_size
    graphs = check_pyg(reader, *nodes_alone, num_nodes=num_nodes, hyperedges=True).graphs
    return incidences, graphs, num_nodes


def _declared_nodes(edge_index: object) -> int | None:
    """Return the number of nodes that an ``EdgeIndex`` states, isolated last ones included."""
    if not isinstance(edge_index, EdgeIndex) or edge_index.sparse_size() == (None, None):
        return None
    return max(edge_index.get_sparse_size())


def _check_edge_weight(edge_weight: object, num_edges: int) -> Tensor | None:
    if edge_weight is None:
        return None
    weight = arguments.check_tensor("edge_weight", edge_weight)
    if weight.is_complex() or weight.shape not in ((num_edges,), (num_edges, 1)):
        raise ValueError(
            f"edge_weight is {weight.dtype} of shape {list(weight.shape)}, expected "
            f"[{num_edges}]: one real number for each edge; pass features as edge_attr="
        )
    return weight.flatten()


def _check_edge_attr(edge_attr: object, num_edges: int, signals: torch.Size) -> Tensor | None:
    # An empty list of features has lost its width.
    is_empty_list = isinstance(edge_attr, Tensor) and edge_attr.shape == (0,) and not num_edges
    if edge_attr is None or is_empty_list:
        return None
    stacked = isinstance(edge_attr, Tensor) and edge_attr.shape[:-2] == signals
    return arguments.check_features("edge_attr", edge_attr, num_edges, "edge", stacked)


def _place_values(
    values: Tensor, edge_weight: Tensor | None, edge_attr: Tensor | None, edge_dim: int | None
) -> tuple[Tensor | None, Tensor | None]:
    """Return ``edge_weight`` and ``edge_attr``, with the values of ``adj_t`` as one of the two."""
    is_one_feature = edge_dim in (1, LAZY) and edge_attr is None
    if values.dim() > 1 and (values.size(1) != 1 or is_one_feature):
        features = arguments.check_features("edge_index.values()", values, None, "edge")
        return edge_weight, _only_one("edge_attr", edge_attr, features)
    if values.is_complex():
        raise TypeError(f"edge_index has {values.dtype} values, expected real numbers")
    if edge_weight is not None and (values == 1).all():  # Torch's matrices cannot lack values.
        return edge_weight, edge_attr
    return _only_one("edge_weight", edge_weight, values.flatten()), edge_attr


def _only_one(name: str, argument: Tensor | None, values: Tensor) -> Tensor:
    if argument is None:
        return values
    if argument.shape != values.shape or (argument != values).any():
        raise ValueError(
            f"{name} differs from the values of the sparse matrix in edge_index, which stand for "
            f"it; pass only one of the two"
        )
    return argument


def _widest_float(features: Sequence[Tensor | None], edge_weight: Tensor | None) -> torch.dtype:
    """Return the dtype of the result. Integer features count as torch's default, weights not."""
    default, present = torch.get_default_dtype(), (part for part in features if part is not None)
    dtypes = [tensor.dtype if tensor.is_floating_point() else default for tensor in present]
    if edge_weight is not None and edge_weight.is_floating_point():
        dtypes.append(edge_weight.dtype)
    return reduce(torch.promote_types, dtypes or [default])


def _looks_like_batch(value: object, edges: Edges, knows_nodes: bool, is_expected: bool) -> bool:
    """Whether an attribute of the edges is more likely a batch vector in the wrong place.

    Unless the reader ``knows_nodes``, there may be more nodes than the edges show. If the attribute
    ``is_expected``, it counts only where it splits the edges into several graphs.
    """
    if not isinstance(value, Tensor) or value.dim() != 1:
        return False
    if value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
        return False
    extra_nodes = value.size(0) - edges.graphs.num_rows(1)
    if (extra_nodes != 0 if knows_nodes else extra_nodes < 0) or not len(value):
        return False
    if len(value) != edges.index.size(1):
        return True
    # Integers are valid on edges, so these must also make sense as graph ids.
    graph_ids = value[edges.index]  # [2, E]
    if (graph_ids != graph_ids[0]).any():
        return False
    return len(graph_ids.unique()) > 1 if is_expected else bool((value == 0).any())
