"""Prepare a batch in a loader's workers, and a graph for a step of link prediction."""

from collections.abc import Sequence
from copy import copy
from typing import Any, Literal

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data
from torch_geometric.transforms import BaseTransform
from torch_geometric.utils import coalesce, is_undirected, negative_sampling, remove_self_loops

from pyg_univgnn._algebra.options import check_count, check_max_degree, resolve_max_degree
from pyg_univgnn._batch.arguments import (
    check_graphs,
    check_index,
    check_integers,
    check_tensor,
    check_tuples,
)
from pyg_univgnn._batch.graphs import sort_graphs
from pyg_univgnn._batch.links import is_joined
from pyg_univgnn._batch.prepared import ID_KEYS, keep_mirrors
from pyg_univgnn._batch.reading import warn
from pyg_univgnn._batch.tables import Mirror
from pyg_univgnn._batch.transfer import download
from pyg_univgnn._migrate.batches import allow_safe_loading
from pyg_univgnn._ops.support import prepare_support

__all__ = ["HideLinks", "Prepare"]

allow_safe_loading()


class Prepare(BaseTransform):  # type: ignore[misc]
    """Checks and indexes a batch on the host, so that a step on it never waits for a device.

    Pass it as the ``collate_fn`` of torch's ``DataLoader``, or as the last ``transform`` of a
    ``NeighborLoader``, or call it on a ``Data`` or a ``Batch``. The result is used like any other.
    It stays prepared through its own ``to``, ``pin_memory`` and ``clone``, and through pickling.
    An ``edge_index``, ``batch`` or ``edge_label_index`` that is changed or replaced is read again.

    Args:
        hops: Those of the local modules, whose pairs are then found here too.
        max_degree: That of those modules. The default is ``KroneckerGNN``'s: 16, but None for a
            batch with an ``edge_label_index``. Where no node is a hub, the pairs serve both.
        follow_batch: As in PyG's ``DataLoader``, when it collates a list of graphs.
        exclude_keys: The same.

    >>> graphs = [Data(edge_index=torch.tensor([[0], [1]]), num_nodes=n) for n in (2, 3)]
    >>> next(iter(torch.utils.data.DataLoader(graphs, 2, collate_fn=Prepare(hops=2))))
    DataBatch(edge_index=[2, 2], num_nodes=5, batch=[5], ptr=[3])
    """

    max_degree: int | Literal["auto"] | None = None

    def __init__(
        self,
        hops: int | Sequence[int] | None = None,
        *,
        max_degree: int | Literal["auto"] | None = "auto",
        follow_batch: list[str] | None = None,
        exclude_keys: list[str] | None = None,
    ) -> None:
        counts: Any = hops if isinstance(hops, list | tuple) else [] if hops is None else [hops]
        self.hops = tuple(check_count("hops", count, 1) for count in counts)
        self.max_degree = "auto" if max_degree == "auto" else check_max_degree(max_degree)
        self.follow_batch, self.exclude_keys = follow_batch, exclude_keys

    def __call__(self, data: Data | Sequence[Data]) -> Data:
        if isinstance(data, list | tuple) and data:
            if others := [item for item in data if not isinstance(item, Data)]:
                raise TypeError(f"data holds a {type(others[0]).__name__}, expected each a Data")
            return self.forward(Batch.from_data_list(data, self.follow_batch, self.exclude_keys))
        return self.forward(copy(data))

    def forward(self, data: Data) -> Data:
        if not isinstance(data, Data) or data.edge_index is None:
            raise TypeError(
                f"data is a {type(data).__name__} with no edge_index, expected a Data with one "
                f"type of edge, or a list of them"
            )
        mirrors = {key: _new_mirror(key, data[key]) for key in ID_KEYS if key in data}
        edges, batch, nodes = mirrors["edge_index"], mirrors.get("batch"), data.num_nodes
        check_tuples("edge_index", data.edge_index, 2 if self.hops else None)
        count = None if batch is None else getattr(data, "num_graphs", None)
        batch, count = check_graphs("edge_index", edges.ids, batch, count, nodes)
        if "batch" in mirrors:  # Graphs.number looks for its tables under this key.
            batch.found["graphs", count] = sort_graphs(batch.ids, count)
        max_degree = resolve_max_degree(self.max_degree, "edge_label_index" in mirrors)
        for hops in self.hops:
            prepare_support(edges, len(batch.ids), count, hops, max_degree)
        keep_mirrors(data, mirrors)
        return data

    def __repr__(self) -> str:
        cap = "" if self.max_degree == "auto" else f", max_degree={self.max_degree}"
        return f"Prepare(hops={list(self.hops)}{cap})" if self.hops else "Prepare()"


def _new_mirror(name: str, ids: object) -> Mirror:
    if type(check_tensor(name, ids)) is not Tensor:
        hint = f"; pass {name}.as_tensor()" if hasattr(ids, "as_tensor") else ""
        raise TypeError(f"{name} is a {type(ids).__name__}, expected a plain tensor{hint}")
    return Mirror(download(check_integers(name, ids)), {})


class HideLinks(BaseTransform):  # type: ignore[misc]
    """Removes the links that a step supervises from ``edge_index``, in both directions.

    A model on pairs sees whether the pair that it is asked about is an edge, and would learn only
    that. Call this anew for each step, or pass it as the ``transform`` of a ``LinkNeighborLoader``.
    The links are ``edge_label_index``, with ``edge_label``; without them, the graph's edges.

    Args:
        share: Of the links, to draw at random and keep. The others stay in the graph.
        negatives: For each kept link whose label is not 0, how many pairs to add with the label 0.
            None of them is an edge or a link of this ``Data``.
        directed: Whether to leave the reverse of a link in the graph. If not, the links of an
            undirected graph are also turned at random: splits list them with the lower id first.

    >>> ring = torch.stack([torch.arange(10), torch.arange(10).roll(1)])
    >>> HideLinks(0.2, negatives=1)(Data(edge_index=ring, num_nodes=10))
    Data(edge_index=[2, 8], num_nodes=10, edge_label_index=[2, 4], edge_label=[4])
    """

    def __init__(
        self, share: float = 1.0, *, negatives: float = 0.0, directed: bool = False
    ) -> None:
        if not 0 < share <= 1:
            raise ValueError(f"share is {share!r}, expected a number above 0 and at most 1")
        if not negatives >= 0:
            raise ValueError(f"negatives is {negatives!r}, expected a number of at least 0")
        self.share, self.negatives, self.directed = share, negatives, directed

    def forward(self, data: Data) -> Data:
        self._check(data)
        data.num_nodes = data.num_nodes  # Fix it, or PyG might count again from fewer edges.
        index = check_index("edge_index", data.edge_index, 2)
        edges = coalesce(index, num_nodes=data.num_nodes)
        is_symmetric = not self.directed and is_undirected(edges)
        all_links, labels = _links(data, edges, is_symmetric)
        links, count = all_links, all_links.size(1)
        if self.share < 1:
            kept = torch.randperm(count, device=links.device)[: max(round(self.share * count), 1)]
            links, labels = links[:, kept], labels[kept]
        if is_symmetric:
            links = links.where(torch.rand(links.size(1), device=links.device) < 0.5, links.flip(0))
        visible = torch.from_numpy(~is_joined(index, links, self.directed)).to(index.device)
        if self.negatives:
            positives = len(labels.nonzero()[:, 0].unique())
            drawn = self._draw(torch.cat([edges, all_links], dim=1), data.num_nodes, positives)
            links = torch.cat([links, drawn], dim=1)
            labels = torch.cat([labels, labels.new_zeros(drawn.size(1), *labels.shape[1:])])
        # Set the labels aside, or PyG would cut them too if they are as many as the edges.
        of_links = {key: data.pop(key) for key, _ in list(data) if key.startswith("edge_label")}
        of_links |= {"edge_label_index": links, "edge_label": labels}
        return data.edge_subgraph(visible).update(of_links)

    def __repr__(self) -> str:
        return f"HideLinks({self.share}, negatives={self.negatives}, directed={self.directed})"

    def _draw(self, known: Tensor, num_nodes: int, positives: int) -> Tensor:
        """Return random pairs ``[2, M]`` that are not among the ``known`` ones."""
        count = round(self.negatives * positives)
        known = known if self.directed else torch.cat([known, known.flip(0)], dim=1)
        drawn = negative_sampling(coalesce(known, num_nodes=num_nodes), num_nodes, count)
        if drawn.size(1) < count / 2:
            warn("the graph is so dense that HideLinks found under half of the negatives")
        return drawn

    def _check(self, data: Data) -> None:
        if not isinstance(data, Data) or data.edge_index is None:
            raise TypeError("data has no edge_index, expected a Data with one type of edge")
        keys, changes_links = set(data.keys()), self.share < 1 or self.negatives > 0
        for key in sorted(keys - {"edge_label_index", "edge_label"}):
            if key.endswith("label_index") or key == "src_index":
                raise ValueError(f"data has {key}, expected its links in edge_label_index")
            if key == "adj_t" or (changes_links and key.startswith("edge_label")):
                raise ValueError(f"data has {key}, which would no longer fit; add it afterwards")
        if self.negatives and "batch" in keys:
            raise ValueError(
                "data has a batch, and negatives could join two of its graphs. Make HideLinks the "
                "data set's transform, or let the loader draw them"
            )
        if "edge_label_index" not in keys and "edge_label" in keys:
            raise ValueError("data has edge_label, but no edge_label_index to say of which pairs")
        if "edge_label_index" not in keys and self.share == 1:
            raise ValueError(
                "data has no edge_label_index, so all its edges would be hidden; pass a lower share"
            )


def _links(data: Data, edges: Tensor, is_symmetric: bool) -> tuple[Tensor, Tensor]:
    """Return the links ``[2, M]`` and their labels: by default each edge once, labelled 1."""
    if "edge_label_index" in data:
        links = check_index("edge_label_index", data.edge_label_index, 2)
    else:
        links = remove_self_loops(edges)[0]
        links = links[:, links[0] < links[1]] if is_symmetric else links
    labels = data.get("edge_label", torch.ones(links.size(1), device=links.device))
    if check_tensor("edge_label", labels).shape[:1] != links.shape[1:]:
        raise ValueError(
            f"edge_label has shape {list(labels.shape)}, expected a row for each of the "
            f"{links.size(1)} columns of edge_label_index"
        )
    return links, labels
