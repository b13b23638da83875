"""Any PyG convolution, corrected by a branch on local pairs."""

from collections.abc import Callable
from functools import partial
from inspect import Parameter, signature
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle
from torch_geometric.nn import EdgeConv, Linear, MessagePassing, MixHopConv, PointNetConv, PPFConv

from pyg_univgnn import Footprint
from pyg_univgnn.nn import PairBranch
from pyg_univgnn.nn.base import PyGModule

_EDGES = "edge_index", "adj_t"
"""The names under which a convolution may take its edges."""

_SETTINGS = "flow", "aggr", "aggr_module", "node_dim", "fuse", "decomposed_layers"
"""What every ``MessagePassing`` has. The wrapper is one too, but these are the convolution's."""


class WithPairs(PyGModule):
    """Your convolution, plus a branch on the pairs of nearby nodes that sees short cycles.

    It is called as ``conv`` is, returns the same shape, and has its attributes. The branch, a
    :class:`PairBranch`, starts at zero and takes none of torch's random numbers. So a script
    begins exactly as it did without the wrapper, and a trained convolution can be fine-tuned.
    Weights that were saved without the wrapper load with ``strict=False``.

    The branch reads a floating ``x``, and an ``edge_weight`` of one number for each edge. Integers
    in ``x`` are taken for ids, and not read. The values of a sparse ``adj_t`` are weights if
    ``conv`` has an argument ``edge_weight``.

    Args:
        conv: Any module whose ``forward`` takes node features first, and has an ``edge_index``.
        hops: How far the pairs reach. With 2, they see the cycles of up to 6 nodes.
        max_degree: A node with more neighbours is a hub. Its edges and triangles count, but
            longer paths avoid it. None makes no node a hub.
        edge_dim: If given, the pairs read an ``edge_attr`` of so many channels; -1 takes them from
            the first call. If ``conv`` has no such argument, pass it by keyword, in the place of
            ``size``, or after all the others.
        pair_channels: Channels of each pair.

    Shapes:
        - **input:** those of ``conv``
        - **output:** that of ``conv``

    Attributes:
        conv: The convolution itself, not a copy.
        pairs: The branch.

    >>> from torch_geometric.nn import SAGEConv
    >>> conv = WithPairs(SAGEConv(4, 8))
    >>> x, edge_index = torch.randn(5, 4), torch.tensor([[0, 1, 3], [1, 2, 4]])
    >>> conv(x, edge_index).equal(conv.conv(x, edge_index))
    True
    """

    hops: int
    _options = ("max_degree",)
    _is_conv, _takes_batch, _takes_two_sides, _reads_sparse_x = True, False, True, True
    _wraps_conv, _has_fixed_widths = True, False

    def __init__(
        self,
        conv: Module,
        *,
        hops: int = 2,
        max_degree: int | None = 16,
        edge_dim: int | None = None,
        pair_channels: int = 16,
    ) -> None:
        parameters = _parameters_of(conv)
        in_channels, out_channels = _guess_widths(conv)
        super().__init__(in_channels, edge_dim, hops=hops, pair_channels=pair_channels)
        self.max_degree = self._check_max_degree(max_degree)
        self.pairs = PairBranch(
            self.in_channels,
            out_channels,
            hops=hops,
            edge_dim=edge_dim,
            pair_channels=pair_channels,
        )
        self.in_channels = in_channels  # A pair stays a pair, as in the convolution.

        names = [p.name for p in parameters]
        self._names = tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
        self._edges_name = next(name for name in _EDGES if name in names)
        self._takes_weights = "edge_weight" in names
        may_take_edge_attr = "edge_attr" in names or any(
            p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters
        )
        self._keeps_edge_attr = bool(edge_dim) and not may_take_edge_attr

        # The branch joins a trained convolution in its mode, on its device, and in its precision.
        self.train(conv.training)
        if (weight := next(conv.parameters(), None)) is not None:
            self.pairs.to(weight.device, weight.dtype)
        if getattr(conv, "explain", None) is False:
            self.explain = False
        self.conv = conv

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Return what ``conv`` does, with the branch added. Of a tuple, the first item gets it."""
        if not isinstance(args, tuple):
            self._refuse_proxy(args)
        given, conv = dict(zip(self._names, args, strict=False)) | kwargs, _child(self, "conv")
        if self._keeps_edge_attr:
            # It is for the pairs alone: a keyword, or a last tensor that is spare or in `size`.
            kwargs.pop("edge_attr", None)
            is_spare = self._names[len(args) - 1 : len(args)] in ((), ("size",))
            if args and is_spare and isinstance(args[-1], Tensor):
                args, given = args[:-1], given | {"edge_attr": args[-1], "size": None}
        # The convolution goes first, so that what it refuses is refused in its own words.
        result = conv(*args, **kwargs)
        out = result[0] if isinstance(result, tuple) else result
        if not (isinstance(out, Tensor) and out.is_floating_point() and out.dim() > 1):
            raise TypeError(_not_correctable(conv, out))

        x, edges, size, axis = given.get(self._names[0]), given.get(self._edges_name), None, -2
        flow = getattr(conv, "flow", "source_to_target")
        is_usual = isinstance(x, Tensor) and x.is_floating_point() and x.dim() == out.dim() == 2
        if not (is_usual and x.size(0) == out.size(0)) or "pos" in given:  # type: ignore[union-attr]
            axis = getattr(conv, "node_dim", -2) if out.dim() > 2 else -2
            x, size = _read_nodes(conv, x, edges, given, out.movedim(axis, -2))
        if (weight := given.get("edge_weight")) is not None:
            weight = _read_weight(weight, edges)
        edge_attr = given.get("edge_attr") if self.edge_dim else None
        graph = self._read(x, edges, weight, edge_attr, None, None, size=size, flow=flow)

        width = out.size(-1) if axis == -2 else out.movedim(axis, -2).size(-1)
        correction = self._output(graph, _child(self, "pairs")(graph, width))
        correction = correction if axis == -2 else correction.movedim(-2, axis)
        if out.shape != correction.shape:
            raise ValueError(_not_correctable(conv, out, list(correction.shape)))
        out = out + correction.to(out.dtype)
        if not isinstance(result, tuple):
            return out
        return getattr(result, "_make", tuple)((out, *result[1:]))  # A named tuple stays one.

    def footprint(self) -> Footprint:
        """Return the formula for what the branch needs. The convolution is not counted."""
        return self.pairs.footprint()

    @property
    def _x_channels(self) -> int:
        return _child(_child(self, "pairs"), "lin_nodes").in_channels

    def _readers(self) -> dict[str, tuple[int, tuple[str, ...]]]:
        return {"pairs.lin_edges": (0, ("edge_dim",))}

    def _argument(self, name: str, default: Any) -> Any:
        return getattr(self, name)

    # Scripts and PyG's containers read and set attributes of their convolutions.

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            # Torch would not make an explainer's mask a parameter if it found the convolution's.
            is_own = name.startswith("__") or name == "_edge_mask"
            if is_own or (conv := _child(self, "conv")) is None:
                raise
        return getattr(conv, name)

    def __setattr__(self, name: str, value: Any) -> None:
        conv = _child(self, "conv")
        if conv is not None and (name in _SETTINGS or not self._has(name)) and hasattr(conv, name):
            return setattr(conv, name, value)
        if name == "explain" and hasattr(conv, name) and False in (value, self.explain):
            # Explainers set their masks on both, but must pass over both if this is False.
            conv.explain = False if value is False else None
        super().__setattr__(name, value)

    def _has(self, name: str) -> bool:
        """Return whether the attribute is the wrapper's own."""
        stores = vars(self), self._modules, self._parameters, self._buffers
        return hasattr(type(self), name) or any(name in store for store in stores)


def _child(module: Module, name: str) -> Any:
    """Return a submodule faster than an attribute does, or None while it is not yet there."""
    return module.__dict__.get("_modules", {}).get(name)


def _setting(name: str) -> property:
    """Return a property that is the convolution's, unless that is no ``MessagePassing``."""
    return property(
        lambda self: getattr(_child(self, "conv"), name, vars(self).get(name)),
        lambda self, value: vars(self).update({name: value}),
    )


def _registering(kind: str) -> Callable[..., RemovableHandle]:
    """Return a method that registers a hook on one step of the convolution's message passing."""

    def register(self: WithPairs, hook: Callable[..., Any]) -> RemovableHandle:
        if not isinstance(self.conv, MessagePassing):
            return getattr(PyGModule, f"register_{kind}")(self, hook)  # It says why not.
        return getattr(self.conv, f"register_{kind}")(partial(_run_hook, self, kind, hook))

    return register


def _run_hook(wrapper: WithPairs, kind: str, hook: Any, conv: Module, *arguments: Any) -> Any:
    """A tool that hooks every ``MessagePassing`` finds both modules, but must run only once."""
    return None if hook in getattr(conv, f"_{kind}s").values() else hook(wrapper, *arguments)


for _name in _SETTINGS:
    setattr(WithPairs, _name, _setting(_name))
for _name in vars(MessagePassing):
    if _name.startswith("register_"):
        setattr(WithPairs, _name, _registering(_name.removeprefix("register_")))


# What the constructor learns from the convolution.


def _parameters_of(conv: Module) -> list[Parameter]:
    """Return the parameters of the convolution's ``forward``, once it is known to be one."""
    if not isinstance(conv, Module):
        raise TypeError(f"conv is {conv!r}, expected a module such as GCNConv(16, 32)")
    if isinstance(conv, WithPairs):
        return _parameters_of(conv.conv)
    parameters = list(signature(conv.forward).parameters.values())
    names = [parameter.name for parameter in parameters]
    if not set(names[1:]) & set(_EDGES):
        reason = "The pairs follow one list of edges, each of which joins two nodes"
        if any(name.endswith("_dict") for name in names):
            reason = "In a heterogeneous model, wrap the convolution of each relation"
        raise TypeError(
            f"{type(conv).__name__} takes ({', '.join(names)}), expected node features and an "
            f"edge_index. {reason}"
        )
    return parameters


def _guess_widths(conv: Module) -> tuple[Any, int]:
    """Return the likely widths of the input and the output, or -1.

    With them the branch has its weights at once, so they can be counted, copied or distributed
    before the first call. That call corrects a wrong guess.
    """
    inside = getattr(conv, "nn", conv)
    parts = inside.modules() if isinstance(inside, Module) else ()
    weights = [part.weight for part in parts if isinstance(part, torch.nn.Linear | Linear)]
    first = weights[0].size(1) if weights and not is_lazy(weights[0]) else -1
    last = weights[-1].size(0) if weights and not is_lazy(weights[-1]) else -1
    if isinstance(conv, EdgeConv):  # Its network reads both ends of an edge.
        first //= 2
    elif isinstance(conv, PointNetConv | PPFConv):  # Theirs also reads the geometry.
        first -= 3 if isinstance(conv, PointNetConv) else 4
    in_channels = getattr(conv, "in_channels", getattr(conv, "channels", first))
    out_channels = getattr(conv, "out_channels", getattr(conv, "channels", last))
    is_pair = isinstance(in_channels, tuple | list) and len(in_channels) == 2
    widths: Any = in_channels if is_pair else [in_channels]
    heads = getattr(conv, "heads", 1) if getattr(conv, "concat", False) else 1
    heads = len(conv.powers) if isinstance(conv, MixHopConv) else heads
    is_known = all(width == -1 or _is_width(width) for width in widths)
    return in_channels if is_known else -1, out_channels * heads if _is_width(out_channels) else -1


def _is_width(value: Any) -> bool:
    return isinstance(value, int) and value > 0


# What the branch reads of a call that the convolution has accepted.


def _read_nodes(
    conv: Module, x: Any, edges: Any, given: dict[str, Any], out: Tensor
) -> tuple[Any, Any]:
    """Return the features and the ``size`` for the branch. ``out`` is ``[..., targets, C]``."""
    is_reversed = getattr(conv, "flow", None) == "target_to_source"
    order = slice(None, None, -1 if is_reversed else 1)  # It puts the sources first, and back.
    pos: Any = given.get("pos")
    size, num_targets = given.get("size"), out.size(-2)
    read = partial(_features, axis=getattr(conv, "node_dim", -2), out=out)
    is_list = type(edges) is Tensor and edges.layout == torch.strided

    if _has_two_sides(x):
        sources, targets = map(read, x)
        # With target_to_source, some of PyG's layers swap the two sides and others do not. The
        # rows of the output show which side held the targets.
        fits = sources is not None and (targets is None or targets.size(-2) == num_targets)
        sources, targets = (sources, targets) if fits else (sources, targets)[order]
    else:
        sources, targets = read(x[0] if isinstance(x, tuple | list) else x), None
        has_more_rows = sources is not None and sources.size(-2) != num_targets
        if has_more_rows and is_list and size is None and not _has_two_sides(pos):
            raise ValueError(_not_correctable(conv, out, f"{sources.size(-2)} rows"))
        if not (has_more_rows or _has_two_sides(pos)):
            return out.new_empty(*out.shape[:-1], 0) if sources is None else sources, None

    # The graph is bipartite. Without their features, something else must count the sources.
    num_sources = None if size is None else size[order][0]
    if sources is None and num_sources is None:
        if _has_two_sides(pos):
            num_sources = pos[order][0].size(0)
        elif is_list:
            num_sources = int(edges[int(is_reversed)].max()) + 1 if edges.numel() else 0
    if sources is None and targets is None:
        targets = out.new_empty(*out.shape[:-1], 0)
    return (sources, targets)[order], (num_sources, num_targets)[order]


def _has_two_sides(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and value[0] is not value[1]


def _features(x: Any, axis: int, out: Tensor) -> Any:
    """Return the features of one side as ``[..., nodes, C]``, or None if nothing was given."""
    if not isinstance(x, Tensor):
        return x
    if not (x.is_floating_point() or x.is_complex()):  # Ids, which the convolution looks up.
        return out.new_empty(*out.shape[:-2], x.size(0 if out.dim() == 2 else axis), 0)
    if x.dim() < 3:
        return x.unsqueeze(1) if x.dim() == 1 else x
    if out.dim() > 2:
        return x.movedim(axis, -2)
    # Each node has several rows, as DNAConv has one for each earlier layer.
    return x.flatten(1, -2).mean(1)


def _read_weight(weight: Any, edges: Any) -> Tensor | None:
    """Return the weights if they are one real number for each edge. Others mean something else."""
    if not isinstance(weight, Tensor) or weight.is_complex() or weight.shape[1:] not in ((), (1,)):
        return None
    is_list = isinstance(edges, Tensor) and edges.layout == torch.strided
    if not weight.dim() or (is_list and weight.size(0) != edges.size(-1)):
        return None
    return weight if weight.is_floating_point() else weight.float()


def _not_correctable(conv: Module, out: Any, expected: object = "floats [..., nodes, C]") -> str:
    is_tensor = isinstance(out, Tensor)
    found = f"{out.dtype} of shape {list(out.shape)}" if is_tensor else f"a {type(out).__name__}"
    return (
        f"{type(conv).__name__} returns {found}, expected {expected}: WithPairs corrects a row of "
        f"features for each node"
    )
