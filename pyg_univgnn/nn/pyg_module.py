"""What every module on PyG's arguments owes to PyG."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.nn.parameter import is_lazy
from torch_geometric.nn import MessagePassing
from torch_geometric.typing import Adj

from pyg_univgnn.algebra.cost import Census, Cost
from pyg_univgnn.algebra.limits import check_cost
from pyg_univgnn.algebra.options import LAZY, check_channels, check_known
from pyg_univgnn.packed.graphs import Edges
from pyg_univgnn.packed.pyg_arguments import SparseBatch, check_edge_list, check_pyg, check_widths


class PyGModule(MessagePassing):  # type: ignore[misc]
    """Reads PyG's arguments for a subclass: checks, lazy widths, the size limit and edge masks.

    It passes no messages. PyG's explainers and ``to_hetero`` find layers by this base class.
    """

    _loaded_while_lazy: frozenset[str] = frozenset()

    def __init__(self, in_channels: int, edge_dim: int | None) -> None:
        super().__init__(aggr=None)
        self.in_channels = check_channels("in_channels", in_channels, 0)
        self.edge_dim = None if edge_dim is None else check_channels("edge_dim", edge_dim, 0)

    def estimate_cost(
        self, sizes: int | Sequence[int] | Tensor, edge_index: Adj | None = None
    ) -> Cost:
        """What ``forward`` compares with the limits, for graphs with these numbers of nodes.

        Args:
            sizes: The nodes in one graph, or in each graph of a batch.
            edge_index: The batch's edges. Without them, work along edges is left out.
        """
        check_known(in_channels=self.in_channels, edge_dim=self.edge_dim)
        census = Census.of(sizes)
        cost = self._price(census)
        if edge_index is not None:
            cost += self._price_edges(census, check_edge_list(edge_index, census.rows(1)))
        return cost

    def register_message_forward_hook(self, hook: Any) -> NoReturn:
        raise TypeError(
            f"{type(self).__name__} has no messages for a hook to see. In place of "
            f"to_hetero_with_bases use to_hetero, and in place of AttentionExplainer GNNExplainer"
        )

    @property
    @abstractmethod
    def _dtype(self) -> torch.dtype:
        """Not that of the first parameter, which may be an explainer's mask."""

    @abstractmethod
    def _price(self, census: Census) -> Cost: ...

    def _price_edges(self, census: Census, edges: Edges) -> Cost:
        """What the edges add to :meth:`_price`."""
        return Cost()

    @abstractmethod
    def _materialize(self, in_channels: int | None, edge_dim: int | None) -> None:
        """Settle each width that is lazy here and not None there, and draw its weights."""

    @abstractmethod
    def _saved_widths(self, shapes: Mapping[str, torch.Size]) -> tuple[int | None, int | None]:
        """``in_channels`` and ``edge_dim``, as far as the shapes of saved weights show them."""

    def _read(
        self,
        x: Tensor | None,
        edge_index: Adj,
        edge_weight: Tensor | None,
        edge_attr: Tensor | None,
        batch: Tensor | None,
        batch_size: int | None,
    ) -> SparseBatch:
        if isinstance(edge_index, Proxy):
            raise TypeError(
                f"{type(self).__name__} cannot be traced, and to_hetero traces the module that it "
                f"is given; call this one from a module of your own, or from PyG's Sequential"
            )
        given = x, edge_index, edge_weight, edge_attr, batch, batch_size
        inputs = check_pyg(self, *given, edge_dim=self.edge_dim, dtype=self._dtype)
        if LAZY in (self.in_channels, self.edge_dim):
            self._settle(inputs.x.size(1), inputs.edge_attr.size(1))
        check_widths(inputs, self.in_channels, self.edge_dim)
        census = inputs.graphs.layout.census
        # The sizes alone come first: pricing millions of edges takes a while itself.
        cost = self._price(census)
        check_cost(cost, self, census)
        check_cost(cost + self._price_edges(census, inputs.edges), self, census)
        return self._mask_edges(inputs) if self.explain else inputs

    @torch.no_grad()
    def _settle(self, in_channels: int | None, edge_dim: int | None) -> None:
        """:meth:`_materialize`, which draws whole layers, but keeping what was loaded of them."""
        loaded = [
            (weight, weight.clone())
            for name, weight in self.named_parameters()
            if name in self._loaded_while_lazy and not is_lazy(weight)
        ]
        self._materialize(in_channels, edge_dim)
        for weight, values in loaded:
            weight.copy_(values)

    def _mask_edges(self, inputs: SparseBatch) -> SparseBatch:
        features = inputs.edge_features()
        masked = self.explain_message(features, len(inputs.x)).to(features.dtype)
        return replace(inputs, edge_weight=masked[:, 0], edge_attr=masked[:, 1:])

    def _load_from_state_dict(
        self, state_dict: Mapping[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if LAZY in (self.in_channels, self.edge_dim):
            shapes = {
                name.removeprefix(prefix): torch.Size() if is_lazy(weight) else weight.shape
                for name, weight in state_dict.items()
                if name.startswith(prefix) and isinstance(weight, Tensor)
            }
            self._settle(*self._saved_widths(shapes))
            if not any(map(is_lazy, state_dict.values())):  # Or its biases were never drawn.
                self._loaded_while_lazy |= set(shapes)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
