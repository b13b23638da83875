"""Give a ``KroneckerConv`` the layer of version 0.9, whose weights fit no ``GCNConv``.

The old layer, whole, takes the place of the branch, and the convolution beside it adds nothing.
"""

import gc
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from pyg_univgnn import Footprint, einsum, nn, row_norm, widen
from pyg_univgnn.nn._part import Part
from pyg_univgnn.nn._weights import materialize

NAMES = "bias", "lin_nodes", "lin_edges", "lin_hops", "lin_factor", "node_update", "act"
"""What the old layer held. Its weights were in this order."""


class OldLayer(Part):
    """Message passing with a bias, plus a bounded MLP of the sums over each node's triangles."""

    def __init__(self, parts: dict[str, Any]) -> None:
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self: Any, graph: nn.GraphInput) -> Tensor:
        parts = self.lin_nodes(graph.x).split(self.lin_nodes.widths, 1)
        own, ends, messages = map(graph.on_nodes, parts)
        edges = self.lin_edges(graph.edge_features)
        pairs = graph.scatter(reverse=edges, onto=einsum("j->ij", ends))
        pairs = (pairs + graph.one_hot_hops().apply(self.lin_hops)).apply(self.act)
        sums = einsum("ij,ik,kj->i", widen(pairs), widen(pairs), pairs.apply(self.lin_factor))
        update = self.node_update(own, row_norm(sums, 16), nn.NodeUpdate.bound(graph))
        passed = einsum("ij,j->i", graph.gcn_matrix(), messages).values.to(messages.dtype)
        return (passed + update.values + self.bias).to(messages.dtype)

    def footprint(self: Any) -> Footprint:
        width, narrow, _ = self.lin_nodes.widths
        pairs = Footprint(2, saved=3 * narrow, scratch=3 * narrow + 24, work=6 * narrow)
        return pairs + Footprint(3, work=narrow) + Footprint(1, saved=4 * width, scratch=6 * width)


class NoConv(Module):
    """Stands in for the ``GCNConv``."""

    flow = "source_to_target"

    def forward(self, x: Tensor, *edges: Any) -> Tensor:
        return torch.zeros((), dtype=x.dtype, device=x.device)


def upgrade_pickled(conv: Any) -> None:
    """Move the parts that an unpickled layer holds itself into an :class:`OldLayer`."""
    parts = {name: getattr(conv, name) for name in NAMES}
    for name in NAMES:
        delattr(conv, name)
    _install(conv, parts)


def upgrade_weights(conv: Any, state_dict: dict[str, Any], prefix: str) -> None:
    """Rebuild a layer that is about to load old weights, and rename those in place."""
    for key in [key for key in state_dict if key.startswith(prefix)]:
        name = key.removeprefix(prefix)
        if name.partition(".")[0] in NAMES and name.partition(".")[0] not in conv._modules:
            state_dict[f"{prefix}pairs.{name}"] = state_dict.pop(key)
    if f"{prefix}pairs.lin_hops.weight" not in state_dict or isinstance(conv.pairs, OldLayer):
        return
    conv._follow({"max_degree": None}, conv._options)
    before, like = [*conv.conv.parameters(), *conv.pairs.parameters()], conv.pairs.lin_paths.weight
    with torch.random.fork_rng([]), torch.inference_mode(False):
        _install(conv, _build_parts(conv))
        conv.pairs.to(like.device, like.dtype).requires_grad_(like.requires_grad)
    for name, width in ("in_channels", "lin_nodes"), ("edge_dim", "lin_edges"):
        saved, layer = (
            state_dict.get(f"{prefix}pairs.{width}.weight"),
            conv.pairs.get_submodule(width),
        )
        if is_lazy(layer.weight) and saved is not None and not is_lazy(saved):
            materialize(layer.weight, saved.shape, like)
            layer.in_channels = saved.size(1)
            setattr(conv, name, saved.size(1) - 1)
    _replace_in_optimizers(before, list(conv.pairs.parameters()))


def _build_parts(conv: Any) -> dict[str, Any]:
    narrow, out, act = conv.pair_channels, conv.out_channels, conv.pairs.act
    widths = max(out, 2 * narrow), narrow, out
    parts = (
        Parameter(torch.zeros(out)),
        nn.Affine(conv.in_channels, widths, gains=(1, 0.1, 1)),
        nn.WithPresence(conv.edge_dim or 0, narrow, variance=0.25),
        nn.HopEmbedding(conv.hops, narrow),
        Linear(narrow, narrow),
        nn.NodeUpdate(narrow, widths[0], out, act=act),
        act,
    )
    return dict(zip(NAMES, parts, strict=True))


def _install(conv: Any, parts: dict[str, Any]) -> None:
    conv.conv, conv.pairs = NoConv(), OldLayer(parts).train(conv.training)
    conv._modules = {"conv": conv.conv, "pairs": conv.pairs} | conv._modules  # As in the old order.
    # A user's subclass may read the parts under their old names.
    vars(conv).update(parts, max_degree=None)


def _replace_in_optimizers(old: list[Parameter], new: list[Parameter]) -> None:
    """Put the new weights into each optimiser that was built before the file was loaded.

    It would otherwise train none of them, and its own saved state would not fit.
    """
    replaced = set(map(id, old))
    for optimizer in (each for each in gc.get_objects() if issubclass(type(each), Optimizer)):
        missing = new
        for group in getattr(optimizer, "param_groups", ()):
            places = [k for k, weight in enumerate(group["params"]) if id(weight) in replaced]
            if places:
                kept = [weight for weight in group["params"] if id(weight) not in replaced]
                group["params"][:] = kept[: places[0]] + missing + kept[places[0] :]
                group.pop("param_names", None)
                missing = []
        for weight in old if not missing else ():
            optimizer.state.pop(weight, None)
