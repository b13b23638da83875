"""The ``from_*`` methods, which check the caller's tensors and make a ``GraphTensor`` of them."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch_geometric.typing import Adj

from pyg_univgnn._algebra.options import check_count, check_max_degree
from pyg_univgnn._batch import arguments, hyperedges
from pyg_univgnn._batch.batch_scope import LEFT_OUT, BatchVector
from pyg_univgnn._batch.collated import confirm_one_graph
from pyg_univgnn._batch.graphs import Graphs
from pyg_univgnn._batch.pyg_arguments import check_incidences, check_pyg, check_set, read_tuples
from pyg_univgnn._batch.tracing import reading, traceable, uncompiled
from pyg_univgnn._ops.scatter import admit_dense, admit_tensor, densify, localise, scatter
from pyg_univgnn._tensor.entries import Entries

Built = TypeVar("Built", bound="Constructors")


class Constructors(Entries):
    """The class methods of ``GraphTensor``."""

    @classmethod
    @traceable
    def from_pyg(
        cls: type[Built],
        x: Tensor | None,
        edge_index: Adj,
        edge_attr: Tensor | None = None,
        batch: BatchVector = LEFT_OUT,
        batch_size: int | None = None,
        *,
        edge_weight: Tensor | None = None,
        num_nodes: int | None = None,
        hops: int | None = None,
        max_degree: int | None = None,
    ) -> Built:
        """The order-2 tensor whose entry (i, j) is the edge i -> j. Parallel edges add.

        The channels are ``edge_weight`` (1 by default), then ``edge_attr``, then ``x`` on the
        diagonal. With ``hops``, the tensor is local: it keeps the pairs that are at most so many
        edges apart, in either direction and of any weight. A node with more than ``max_degree``
        neighbours is a hub: its edges are kept, but no longer path may pass it or end in it.

        Shapes:
            - **input:** ``x [N, F]``, ``edge_index [2, E]``, ``edge_attr [E, D]``, ``batch [N]``
            - **output:** ``[n, n, 1 + D + F]`` for each graph

        >>> GraphTensor.from_pyg(torch.ones(3, 4), torch.tensor([[0], [1]]), hops=2)
        GraphTensor(order=2, graphs=1, nodes=3, channels=5, hops=2)
        """
        passed = x, edge_index, edge_weight, edge_attr, batch, batch_size
        inputs = reading(check_pyg)(cls, *passed, num_nodes=num_nodes, dense=hops is None)
        if hops is None:
            return cls(2, densify(admit_dense(inputs)), inputs.callers_graphs)
        inputs = reading(localise)(
            inputs, check_count("hops", hops, 1), check_max_degree(max_degree)
        )
        return cls(2, densify(inputs), inputs.callers_graphs, inputs.support)

    @classmethod
    @traceable
    def from_set(
        cls: type[Built], x: Tensor, batch: BatchVector = LEFT_OUT, batch_size: int | None = None
    ) -> Built:
        """The order-1 tensor with one element for each row of ``x [N, C]``.

        >>> GraphTensor.from_set(torch.ones(3, 4), torch.tensor([0, 0, 1]))
        GraphTensor(order=1, graphs=2, nodes=3, channels=4)
        """
        return cls(1, *reading(check_set)(cls, x, batch, batch_size))

    @classmethod
    @uncompiled
    def from_hyperedges(
        cls: type[Built],
        x: Tensor | None,
        edge_index: Tensor,
        edge_attr: Tensor | None = None,
        batch: BatchVector = LEFT_OUT,
        batch_size: int | None = None,
        *,
        edge_weight: Tensor | None = None,
        num_nodes: int | None = None,
    ) -> Built:
        """The symmetric order-k tensor of the hyperedges in the columns of ``edge_index [k, M]``.

        List a hyperedge once: it fills the entries of all k! orders of its nodes, and repeats add.
        The channels are those of :meth:`from_pyg`. For ordered tuples, use :meth:`from_sparse`.

        >>> GraphTensor.from_hyperedges(None, torch.tensor([[0], [1], [2]])).values.sum()
        tensor(6.)
        """
        hyperedges.check_distinct(arguments.check_index("edge_index", edge_index, None))
        passed = x, edge_index, edge_weight, edge_attr, batch, batch_size
        inputs = check_pyg(cls, *passed, num_nodes=num_nodes, hyperedges=True)
        values = densify(hyperedges.in_every_order(admit_dense(inputs)))
        return cls(inputs.edges.order, values, inputs.graphs)

    @classmethod
    @uncompiled
    def from_incidence(
        cls: type[Built],
        x: Tensor | None,
        edge_index: Tensor,
        edge_attr: Tensor | None = None,
        batch: BatchVector = LEFT_OUT,
        batch_size: int | None = None,
        *,
        order: int,
        edge_weight: Tensor | None = None,
        num_nodes: int | None = None,
    ) -> Built:
        """:meth:`from_hyperedges` for an incidence list, in a ``Data`` or a ``HyperGraphData``.

        Each column of ``edge_index`` is a node and the id of a hyperedge that holds it. Every
        hyperedge must have ``order`` nodes, and has one row of ``edge_attr`` and ``edge_weight``.

        >>> GraphTensor.from_incidence(None, torch.tensor([[0, 1, 2], [0, 0, 0]]), order=3)
        GraphTensor(order=3, graphs=1, nodes=3, channels=1)
        """
        passed = x, edge_index, batch, batch_size, num_nodes
        incidences, graphs, num_nodes = check_incidences(cls, *passed)
        index = hyperedges.group_incidences(incidences, graphs, check_count("order", order, 1))
        return cls.from_hyperedges(
            x, index, edge_attr, batch, batch_size, edge_weight=edge_weight, num_nodes=num_nodes
        )

    @classmethod
    @traceable
    def from_sparse(
        cls: type[Built],
        index: Tensor,
        values: Tensor,
        batch: BatchVector = LEFT_OUT,
        batch_size: int | None = None,
        *,
        num_nodes: int | None = None,
    ) -> Built:
        """The order-k tensor with ``values [M, C]`` at the node ids ``index [k, M]``.

        Other entries are zero, and repeated tuples add.

        >>> GraphTensor.from_sparse(torch.tensor([[0], [2]]), torch.ones(1, 4))
        GraphTensor(order=2, graphs=1, nodes=3, channels=4)
        """
        index = arguments.check_tuples("index", index, None)
        values = arguments.check_features("values", values, index.size(1), "column of index")
        values = arguments.as_floating(values)
        tuples, callers = reading(read_tuples)(cls, "index", index, batch, batch_size, num_nodes)
        order, graphs = tuples.order, confirm_one_graph(callers, tuples)
        graphs = admit_tensor(graphs, order, values.size(1), values, joined=False)
        values = scatter(graphs.num_rows(order), graphs.rows(tuples.index), values)
        return cls(order, values, callers)

    @classmethod
    @uncompiled
    def from_list(
        cls: type[Built],
        tensors: Sequence[Tensor],
        sizes: Sequence[int] | Tensor | None = None,
        *,
        batch: Tensor | None = None,
    ) -> Built:
        """From one ``[n, ..., n, C]`` tensor for each graph. Order 0 needs ``sizes``.

        ``batch`` is as in :meth:`from_padded`.

        >>> GraphTensor.from_list([torch.ones(2, 2, 4), torch.ones(3, 3, 4)]).sizes
        tensor([2, 3])
        """
        order, sizes = arguments.check_dense_list(tensors, sizes)
        graphs = arguments.check_numbered(sizes, batch)
        if order == 0:
            return cls(0, torch.stack(list(map(arguments.as_floating, tensors))), graphs)
        rows = (tensors[place].flatten(end_dim=-2) for place in sizes.argsort(stable=True).tolist())
        return cls._from_packed(order, torch.cat(list(map(arguments.as_floating, rows))), graphs)

    @classmethod
    @uncompiled
    def from_padded(
        cls: type[Built], dense: Tensor, mask: Tensor, batch: Tensor | None = None
    ) -> Built:
        """From ``dense [B, n, ..., n, C]``, keeping the nodes where ``mask [B, n]`` is true.

        The nodes are numbered graph by graph, or as in ``batch``: the i-th node that it puts in a
        graph is the i-th one kept there.

        The last axis is always channels: pass a dense adjacency as ``adj.unsqueeze(-1)``.

        >>> mask = torch.tensor([[True, True], [True, False]])
        >>> GraphTensor.from_padded(torch.ones(2, 2, 2, 4), mask).sizes
        tensor([2, 1])
        """
        order = arguments.check_padded(dense, mask)
        graphs = arguments.check_numbered(mask.sum(1), batch)
        if order == 0:
            return cls(0, arguments.as_floating(dense).clone(), graphs)
        places = graphs.batch.argsort(stable=True).argsort()  # The mask lists graph by graph.
        index = graphs.padded_index(order, slots=mask.nonzero()[places, 1])
        return cls._from_packed(order, arguments.as_floating(dense[index]), graphs)

    @classmethod
    def _from_packed(cls: type[Built], order: int, packed: Tensor, graphs: Graphs) -> Built:
        return cls(order, graphs.spread(graphs.unpack(packed, order), order), graphs)
