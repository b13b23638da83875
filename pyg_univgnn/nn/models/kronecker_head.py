"""From the states of ``KroneckerGNN`` to its output."""

from collections.abc import Iterable
from functools import partial
from typing import Any, cast

from torch import Tensor
from torch.nn import Linear
from torch.nn.functional import dropout
from torch_geometric.nn import JumpingKnowledge
from torch_geometric.nn.resolver import aggregation_resolver

from pyg_univgnn._batch.pyg_arguments import SparseBatch
from pyg_univgnn._kernels.pointwise import Activation
from pyg_univgnn.functional.products import einsum
from pyg_univgnn.functional.rows import cat
from pyg_univgnn.nn._option_record import describe, rebuild
from pyg_univgnn.nn._weights import GainLinear, resize
from pyg_univgnn.nn.models.stack import StackedModel
from pyg_univgnn.nn.node_path import normalise, on_graphs, read_rows, sum_rows
from pyg_univgnn.nn.readout import Choice, Readout
from pyg_univgnn.tensor import GraphTensor

HEAD_PARTS = "jk", "lin_nodes", "readout", "lin_hidden", "lin_out"

State = tuple[Tensor, Tensor]
"""The rows of the pairs, and of the wide path."""


class KroneckerHead(StackedModel):
    """A base and not a child, so that the weights keep the names under which they were saved."""

    act: Activation
    dropout: float

    # For a model that an earlier version pickled whole.
    node_channels, _sums_nodes, _sums_rows = 0, True, False
    jk_mode: str | None = None
    state_order = 2

    def _build_head(self, readout: Choice) -> None:
        width, channels = 2 * self.hidden_channels, self._head_channels
        if self._jumps:
            self.jk = JumpingKnowledge(self.jk_mode, channels, self.num_layers)
            channels *= self.num_layers if self.jk_mode == "cat" else 1
        if not self._reads_wide_path:
            self.lin_nodes = Linear(channels, width) if self._out_order < 2 else None
            channels = width if self._out_order < 2 else channels
            if not self._sums_nodes:
                self.readout = Readout(readout, width)
                channels = self.readout.out_channels
            # A sum over the nodes is large. A dense model's keeps the draw of earlier versions.
            is_damped = self.level == "graph" and (self.hops or not self._sums_nodes)
            hidden: Any = partial(GainLinear, gain=0.2) if is_damped else Linear
            self.lin_hidden, channels = hidden(channels, width), width
        self.lin_out = Linear(channels, self.out_channels)

    @property
    def _first_linear(self) -> str:
        """The name of the layer that reads what ``jk`` has joined."""
        if self._reads_wide_path:
            return "lin_out"
        return "lin_nodes" if self._out_order < 2 else "lin_hidden"

    def _option(self, name: str) -> Any:
        if name == "jk":
            return self.jk_mode if self._jumps else None
        if name == "readout":
            return "sum" if self._sums_nodes else describe(list(self.readout.aggrs))
        return super()._option(name)

    def _head_options(self, loaded: set[str]) -> Iterable[str]:
        readers = {"jk": self._first_linear} | (
            {} if self._out_order else {"readout": "lin_hidden"}
        )
        modules = {name.partition(".")[0] for name in loaded}
        return [*super()._head_options(loaded), *(k for k in readers if readers[k] in modules)]

    def _adopt(self, name: str, value: Any) -> bool:
        """No weight is added or replaced, since an optimiser may already hold the present ones."""
        if name == "jk":
            width = self._head_channels * (self.num_layers if value == "cat" else 1)
            if value == "lstm" or not resize(self.get_submodule(self._first_linear), width):
                return False
            self.jk_mode, self.jk = value, value and JumpingKnowledge(value)
        elif name == "readout":
            choice = value if value == "sum" else rebuild(value, aggregation_resolver)
            readout = choice and Readout(choice, 2 * self.hidden_channels)
            if not (readout and resize(self.lin_hidden, readout.out_channels)):
                return False
            self.readout, self._sums_nodes = readout, choice == "sum"
        else:
            return super()._adopt(name, value)
        return True

    @property
    def _reads_wide_path(self) -> bool:
        """And nothing else: an MLP on the pairs would bypass the bound on what they add to it."""
        return bool(self.node_channels) and self.level == "node"

    @property
    def _head_channels(self) -> int:
        """Those that the readout takes from one layer."""
        if self._out_order == 2:
            return self.hidden_channels
        return self.node_channels + (0 if self._reads_wide_path else 2 * self.hidden_channels)

    @property
    def _jumps(self) -> bool:
        return self.jk_mode not in (None, "last")

    def _read_rows(self, inputs: SparseBatch, values: Tensor) -> GraphTensor:
        pairs = on_graphs(inputs, 2, values)
        return sum_rows(pairs, inputs.pair_weight) if self._sums_rows else read_rows(pairs)

    def _at_nodes(self, inputs: SparseBatch, state: State) -> Tensor:
        rows = self._read_rows(inputs, state[0])
        return (cat([rows, rows.with_values(state[1])]) if self.node_channels else rows).values

    def _for_head(self, inputs: SparseBatch, state: State) -> Tensor:
        if self._out_order < 2:
            return state[1] if self._reads_wide_path else self._at_nodes(inputs, state)
        rows = self._at_edges_or_pairs(state[0], inputs)
        return rows if self.hops is None else normalise(rows)

    def _head(self, inputs: SparseBatch, states: list[State]) -> Tensor:
        """Empty graphs share a row."""
        read = partial(self._for_head, inputs)
        rows = self.jk([read(each) for each in states]) if self._jumps else read(states[-1])
        if not self._reads_wide_path:
            if self._out_order < 2:
                rows = self.act(cast(Linear, self.lin_nodes)(rows))
                rows = (rows if self._out_order else self._pool(inputs, rows)).to(
                    states[0][0].dtype
                )
            rows = self.act(self.lin_hidden(rows))
        return self.lin_out(dropout(rows, self.dropout, self.training))

    def _pool(self, inputs: SparseBatch, nodes: Tensor) -> Tensor:
        graphs = inputs.graphs.compact()
        if self._sums_nodes:
            return einsum("i->", GraphTensor(1, nodes, graphs, inputs.support)).values
        return self.readout(nodes, graphs.batch, graphs.batch_size)
