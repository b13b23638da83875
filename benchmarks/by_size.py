"""The best that stored tensors allow: no padding, and only as much at once as a cache holds.

Graphs of one size go through together. A large hidden tensor is computed a few channels at a time,
and again in the backward pass.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from benchmarks import padded
from pyg_univgnn.nn import EquivariantLinear

PART_ENTRIES = 2**22
"""Of a hidden tensor, unless one channel has more."""


def in_groups(function: Callable[[Tensor], Tensor], graphs: Sequence[Tensor]) -> Tensor:
    """The rows of each graph's output in turn, from a function of ``[graphs, n, n, C]``."""
    outs = {}
    for n in set(map(len, graphs)):
        places = [place for place, graph in enumerate(graphs) if len(graph) == n]
        out = function(torch.stack([graphs[place] for place in places]))
        outs.update(zip(places, out.reshape(len(places), -1, out.size(-1)), strict=True))
    return torch.cat([outs[place] for place in range(len(graphs))])


def layer_in_parts(layer: EquivariantLinear | padded.HiddenLayer, x: Tensor) -> Tensor:
    if isinstance(layer, EquivariantLinear):
        return padded.linear(layer, x, None, layer.bias)
    order = sum(lift.out_order for lift in layer.lift.children())
    width = max(PART_ENTRIES // (len(x) * x.size(1) ** order), 1)
    if width >= layer.hidden_channels:
        return padded.hidden_layer(layer, x, None)
    return sum(
        checkpoint(
            padded.hidden_layer, layer, x, None, slice(first, first + width), use_reentrant=False
        )
        for first in range(0, layer.hidden_channels, width)
    )
