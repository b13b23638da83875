"""The node features of ``KroneckerGNN``, which message passing keeps wide."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor
from torch.nn import Linear, Module, ModuleList
from torch.nn.functional import dropout

from pyg_univgnn._batch.pyg_arguments import SparseBatch
from pyg_univgnn._kernels.pointwise import Activation
from pyg_univgnn.functional.fusion import fused
from pyg_univgnn.nn import node_path
from pyg_univgnn.nn._recompute import Layer
from pyg_univgnn.nn._weights import GainLinear
from pyg_univgnn.nn.first_layers import Affine
from pyg_univgnn.nn.node_path import NodeUpdate
from pyg_univgnn.tensor import GraphTensor

RESTART = 0.1
"""The share of a node's first state that comes back in each layer, as in APPNP."""


class WidePath(Module):
    """Before each block the nodes are added to the pairs, and after it the pairs to the nodes."""

    def __init__(
        self,
        channels: tuple[int, int, int],
        num_layers: int,
        ends_in_pairs: bool,
        dropout: float,
        act: Activation,
    ) -> None:
        """``channels``: of the input, the nodes and the pairs."""
        super().__init__()
        (features, wide, narrow), layers = channels, range(num_layers)
        self.dropout, self.act, self.lin_in = dropout, act, Affine(features, [wide], [1])
        self.lin_ends = ModuleList(GainLinear(wide, narrow, 0.3, bias=False) for _ in layers)
        self.lin_last = Linear(wide, 2 * narrow, bias=False) if ends_in_pairs else None
        self.lin_own = ModuleList(Linear(wide, wide) for _ in layers)
        self.updates = ModuleList(NodeUpdate(2 * narrow, wide, wide, act) for _ in layers)

    def unroll(
        self,
        inputs: SparseBatch,
        blocks: Sequence[Callable[[Tensor], Tensor]],
        read_rows: Callable[[Tensor], GraphTensor],
    ) -> tuple[Tensor, list[Layer]]:
        """The first state of the nodes, and for each block a layer on the pairs and the nodes."""
        matrix, size = node_path.gcn_matrix(inputs), node_path.size_of(inputs.x)
        first = self._drop(self.act(self.lin_in(inputs.x)))
        restart = RESTART * first

        def layer(place: int, state: list[Tensor]) -> list[Tensor]:
            nodes = state.pop()
            on_nodes = node_path.on_graphs(inputs, 1, nodes)
            pairs = state.pop() + node_path.spread(
                inputs, fused(on_nodes.apply, self.lin_ends[place]).values
            )
            pairs = blocks[place](pairs)
            rows = read_rows(pairs).values
            passed = (1 - RESTART) * node_path.pass_messages(inputs, matrix, nodes)
            own = fused(on_nodes.apply, self.lin_own[place])
            nodes = passed + restart + self._drop(self.updates[place](own, rows, size).values)
            if self.lin_last is not None and place == len(blocks) - 1:
                for end, half in zip("ij", self.lin_last(nodes).chunk(2, dim=1), strict=True):
                    pairs = pairs + node_path.spread(inputs, half, end)
            return [pairs, nodes]

        return first, [partial(layer, place) for place in range(len(blocks))]

    def parts(self, place: int) -> list[Module]:
        """The modules that one layer calls."""
        last = (
            [self.lin_last] if self.lin_last is not None and place == len(self.updates) - 1 else []
        )
        return [self.lin_ends[place], self.lin_own[place], self.updates[place], *last]

    def _drop(self, values: Tensor) -> Tensor:
        return dropout(values, self.dropout, self.training)
