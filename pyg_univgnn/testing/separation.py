"""Which model can tell graphs apart, whatever its width, depth and weights."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch_geometric.data import Batch, Data

from pyg_univgnn._algebra.options import MAX_DEGREE, check_choice, check_count
from pyg_univgnn.testing.colours import by_messages, by_products, has_blank_edge

MODELS: dict[str, dict[str, Any]] = {
    "message passing": {"order": 2},
    "KroneckerGNN(hops=2)": {"hops": 2},
    "KroneckerGNN(hops=3)": {"hops": 3},
    "KroneckerGNN()": {},
    "KroneckerGNN(order=4)": {"order": 4},
    "KroneckerGNN(order=4, state_order=3)": {"order": 4, "state_order": 3},
}
"""By rising cost. Each ``KroneckerGNN`` separates what those before it do, blank edges aside."""


def separable(
    a: Data,
    b: Data,
    *,
    order: int = 3,
    state_order: int = 2,
    hops: int | None = None,
    max_degree: int | None = MAX_DEGREE,
) -> bool:
    """Whether ``KroneckerGNN`` with these options can give two graphs different outputs.

    ``order=2`` stands for message passing. It reads ``x``, ``edge_index``, ``edge_attr`` and
    ``edge_weight``, and features differ unless they are exactly equal in float64.

    >>> from torch_geometric.data import Data
    >>> def rings(*successors):
    ...     return Data(edge_index=torch.tensor([range(6), successors]), num_nodes=6)
    >>> hexagon, triangles = rings(1, 2, 3, 4, 5, 0), rings(1, 2, 0, 4, 5, 3)
    >>> separable(hexagon, triangles, order=2), separable(hexagon, triangles, hops=1)
    (False, True)
    """
    options = order, state_order, hops, max_degree
    return _colour(a, *options) != _colour(b, *options)


def cheapest_model(a: Data, b: Data) -> str | None:
    """The name of the first of six models that separates them, or ``None`` if none does.

    It tries message passing, and then ``KroneckerGNN`` with ``hops=2``, with ``hops=3``, on all
    pairs, with ``order=4``, and with a state on triples.

    >>> from torch_geometric.data import Data
    >>> successors = [1, 2, 3, 4, 5, 0], [1, 2, 0, 4, 5, 3]  # A hexagon, and two triangles.
    >>> graphs = [Data(edge_index=torch.tensor([range(6), to]), num_nodes=6) for to in successors]
    >>> cheapest_model(*graphs)
    'KroneckerGNN(hops=2)'
    """
    return next((name for name, options in MODELS.items() if separable(a, b, **options)), None)


def count_confused(graphs: Iterable[Data], up_to: str | None = None) -> dict[str, int]:
    """By the names of :func:`cheapest_model`, how many graphs each must confuse with another.

    Duplicates count for every model. ``up_to`` names the last one to try, to save time.

    >>> from torch_geometric.data import Data
    >>> successors = [1, 2, 3, 4, 5, 0], [1, 2, 0, 4, 5, 3]  # A hexagon, and two triangles.
    >>> graphs = [Data(edge_index=torch.tensor([range(6), to]), num_nodes=6) for to in successors]
    >>> count_confused(graphs, up_to="KroneckerGNN(hops=2)")
    {'message passing': 2, 'KroneckerGNN(hops=2)': 0}
    """
    names = list(MODELS)
    last = names[-1] if up_to is None else check_choice("up_to", up_to, names)
    if isinstance(graphs, Data) and not isinstance(graphs, Batch):
        raise TypeError("graphs is one Data, expected a data set, a list or a Batch")
    confused = all_graphs = graphs.to_data_list() if isinstance(graphs, Batch) else list(graphs)
    counts: dict[str, int] = {}
    for name in names[: names.index(last) + 1]:
        # A model need only try what the last one confused, unless that one saw more than it does:
        # only message passing sees parallel edges singly, and no dense model sees a blank edge.
        if name == names[1] or (name == "KroneckerGNN()" and any(map(has_blank_edge, all_graphs))):
            confused = all_graphs
        try:
            colours = [_colour(graph, **MODELS[name]) for graph in confused]
        except ValueError as error:
            if not counts:
                raise
            raise ValueError(f"{name} was refused after {counts}; pass up_to. {error}") from None
        sizes = Counter(colours)
        coloured = zip(confused, colours, strict=True)
        confused = [graph for graph, colour in coloured if sizes[colour] > 1]
        counts[name] = len(confused)
    return counts


def _colour(
    graph: Data,
    order: int = 3,
    state_order: int = 2,
    hops: int | None = None,
    max_degree: int | None = MAX_DEGREE,
) -> int:
    if not isinstance(graph, Data) or (isinstance(graph, Batch) and graph.num_graphs != 1):
        raise TypeError(
            f"a graph is a {type(graph).__name__}, expected a Data of one graph; "
            f"for NetworkX's, use torch_geometric.utils.from_networkx, with group_edge_attrs if "
            f"its edges have weights"
        )
    if graph.edge_index is None and any(key.startswith("adj") for key in graph.keys()):  # noqa: SIM118
        raise ValueError("a graph has an adjacency matrix, expected an edge_index")
    if hops is not None and (order == 2 or state_order != 2):
        raise ValueError(f"hops is {hops}, which needs order 3 or 4, and state_order=2")
    if (order, state_order) == (2, 2):
        return by_messages(graph)
    return by_products(graph, order, state_order, hops and check_count("hops", hops, 1), max_degree)
