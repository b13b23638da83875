"""Turn a ``KroneckerConv`` into the layer of version 0.9, whose weights fit no ``GCNConv``.

The module stays the same object, and changes its class. Its weights then have the names and the
order that they had, so whatever it saves is recognised here again.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter
from torch_geometric.typing import Adj, Size

from pyg_univgnn import Footprint, einsum, nn, row_norm, widen
from pyg_univgnn._migrate.parts import replace_in_optimizers
from pyg_univgnn.nn import _lazy
from pyg_univgnn.nn._part import KEY

TELLING_NAMES = "lin_nodes", "lin_edges", "lin_hops", "lin_factor", "node_update"
"""The parts whose weights give an old file away. It also has ``bias``, and perhaps ``act``."""


class OldConv(nn.KroneckerConv):
    """Message passing with a bias, plus a bounded MLP of the sums over each node's triangles."""

    _todays_class: type
    _options = "act", "max_degree"
    _takes_two_sides = _wraps_conv = False
    _homes: Mapping[str, str] = {}

    def reset_parameters(self) -> None:
        super().reset_parameters()
        torch.nn.init.zeros_(self.bias)

    def forward(
        self,
        x: Any,
        edge_index: Adj,
        edge_attr: Tensor | None = None,
        edge_weight: Tensor | None = None,
        size: Size = None,
    ) -> Tensor:
        graph = self._read(x, edge_index, edge_weight, edge_attr, None, None, size=size)
        own, ends, messages = map(graph.on_nodes, self.lin_nodes(graph.x).split(self._widths, 1))
        edges = self.lin_edges(graph.edge_features)
        pairs = graph.scatter(reverse=edges, onto=einsum("j->ij", ends))
        pairs = (pairs + graph.one_hot_hops().apply(self.lin_hops)).apply(self.act)
        wide = widen(pairs)  # A hub's sums can pass the range of half precision.
        sums = einsum("ij,ik,kj->i", wide, wide, pairs.apply(self.lin_factor))
        update = self.node_update(own, row_norm(sums, 16), nn.NodeUpdate.bound(graph))
        passed = einsum("ij,j->i", graph.gcn_matrix(), messages).values.to(messages.dtype)
        return self._output(graph, (passed + update.values + self.bias).to(messages.dtype))

    def footprint(self) -> Footprint:
        width, narrow, _ = self._widths
        pairs = Footprint(2, saved=3 * narrow, scratch=3 * narrow + 24, work=6 * narrow)
        nodes = Footprint(1, saved=4 * width, scratch=6 * width)
        return pairs + Footprint(3, work=narrow) + nodes + Footprint("edges", held=narrow)

    def _argument(self, name: str, default: Any) -> Any:
        return getattr(self, name) if name == "max_degree" else vars(self).get(name, default)

    def _defaults(self) -> dict[str, Any]:
        return {}

    def _readers(self) -> _lazy.Readers:
        return {"lin_nodes": (1, ("in_channels",)), "lin_edges": (1, ("edge_dim",))}

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle it under today's class, since no name leads to the one that is made for it."""
        return object.__new__, (self._todays_class,), self.__getstate__()


@cache
def _old_class(cls: type) -> type:
    """Return the class in which ``OldConv`` stands between a user's subclass and ours."""
    bases = (OldConv,) if cls is nn.KroneckerConv else (cls, OldConv)
    return type(cls.__name__, bases, {"__module__": cls.__module__, "_todays_class": cls})


def upgrade_pickled(conv: Any) -> None:
    """Give an unpickled layer the old class, if it holds the old parts."""
    if "lin_hops" in conv._modules and not isinstance(conv._modules.get("pairs"), nn.PairBranch):
        conv.__class__ = _old_class(conv.__class__)


def upgrade_weights(conv: Any, state_dict: dict[str, Any], prefix: str) -> None:
    """Rebuild a layer that is about to load old weights."""
    names = {key.removeprefix(prefix).split(".")[0] for key in state_dict if key.startswith(prefix)}
    # A subclass may use one of the names itself.
    if isinstance(conv, OldConv) or all(hasattr(conv, n) for n in names & set(TELLING_NAMES)):
        return
    replaced = ["pairs"] if "conv" in names else ["conv", "pairs"]  # That one is a subclass's.
    if "conv" in replaced:
        _refuse_new_options(conv, conv._is_record(state_dict.get(prefix + KEY)))
    before = [weight for name in replaced for weight in getattr(conv, name).parameters()]
    # A lazy weight cannot be moved to the meta device, only made there.
    device = torch.device("meta" if conv.pairs.lin_paths.weight.is_meta else "cpu")
    with torch.random.fork_rng([]), torch.inference_mode(False), device:
        parts = _build_parts(conv)

    # An activation that was left at its default may still follow a record.
    parts.node_update._unstated = conv.pairs._unstated
    conv._unstated = {**conv._unstated, **conv.pairs._unstated}
    if "max_degree" in conv._unstated and conv.max_degree == conv._unstated["max_degree"]:
        conv.max_degree = conv._unstated["max_degree"] = None

    # The new parts come before any that a subclass has added, as they did.
    conv.__class__ = _old_class(conv.__class__)
    for name in replaced:
        delattr(conv, name)
    conv.act, conv._widths = parts.act, parts.lin_nodes.widths
    conv._modules = type(conv._modules)(parts._modules | conv._modules)
    conv._parameters = type(conv._parameters)(parts._parameters | conv._parameters)
    _lazy.settle_from_weights(conv, state_dict, prefix)
    replace_in_optimizers(before, list(parts.parameters()), list(conv.parameters()))


def _refuse_new_options(conv: Any, has_record: bool) -> None:
    """Raise an error if the layer was given an option that the old one would ignore."""
    gcn, default_cap = conv.conv, conv._unstated.get("max_degree")
    is_set = {
        "max_degree": not has_record and conv.max_degree not in (None, default_cap),
        "improved": gcn.improved,
        "normalize": not gcn.normalize,
        "add_self_loops": not gcn.add_self_loops,
        "bias": gcn.bias is None,
        "flow": gcn.flow != "source_to_target",
        "aggr": gcn.aggr not in ("add", "sum"),
    }
    if name := next(filter(is_set.get, is_set), None):
        raise RuntimeError(
            f"these weights are of version 0.9's KroneckerConv, which had no option {name}, and "
            f"would compute something else with it. Build the layer without {name}"
        )


def _build_parts(conv: Any) -> Any:
    """Return a module with the old parts, in the device, dtype and mode of those they replace."""
    narrow, out, like = conv.pair_channels, conv.out_channels, conv.pairs.lin_paths.weight
    widths, parts = (max(out, 2 * narrow), narrow, out), Module()
    parts.bias, parts.act = Parameter(torch.zeros(out)), conv.pairs.act
    parts.lin_nodes = nn.Affine(conv.in_channels, widths, gains=(1, 0.1, 1))
    parts.lin_edges = nn.WithPresence(conv.edge_dim or 0, narrow, variance=0.25)
    parts.lin_hops, parts.lin_factor = nn.HopEmbedding(conv.hops, narrow), Linear(narrow, narrow)
    parts.node_update = nn.NodeUpdate(narrow, widths[0], out, act=conv.pairs.act)
    for weight in parts.parameters():
        weight.requires_grad = like.requires_grad
    return parts.to(like.device, like.dtype).train(conv.training)
