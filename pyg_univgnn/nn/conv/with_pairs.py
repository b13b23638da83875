"""Any PyG convolution, corrected by a branch on local pairs."""

from inspect import signature
from typing import Any

import torch
from torch.nn import Module
from torch_geometric.nn import Linear

from pyg_univgnn import Footprint
from pyg_univgnn.nn import PairBranch
from pyg_univgnn.nn.base import PyGModule


class WithPairs(PyGModule):
    """Your convolution, plus a branch on the pairs of nearby nodes that sees short cycles.

    It is called as ``conv`` is, returns the same shape, and has its attributes. The branch, a
    :class:`PairBranch`, starts at zero and takes none of torch's random numbers. So a script
    begins exactly as it did without the wrapper, and a trained convolution can be fine-tuned.

    Args:
        conv: Any module whose ``forward`` takes node features first, and has an ``edge_index``.
        hops: How far the pairs reach. With 2, they see the cycles of up to 6 nodes.
        max_degree: A node with more neighbours is a hub. Its edges and triangles count, but
            longer paths avoid it. None makes no node a hub.
        edge_dim: If given, the pairs read an ``edge_attr`` of so many channels; -1 takes them from
            the first call. If ``conv`` has no such argument, pass it by keyword.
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
    _has_fixed_widths = False

    def __init__(
        self,
        conv: Module,
        *,
        hops: int = 2,
        max_degree: int | None = 16,
        edge_dim: int | None = None,
        pair_channels: int = 16,
    ) -> None:
        names = _argument_names(conv)
        in_channels, out_channels = _guess_widths(conv)
        super().__init__(in_channels, edge_dim, hops=hops, pair_channels=pair_channels)
        self.max_degree, self.out_channels = self._check_max_degree(max_degree), out_channels
        self._names = names
        self.pairs = PairBranch(
            self.in_channels,
            out_channels,
            hops=hops,
            edge_dim=edge_dim,
            pair_channels=pair_channels,
        )
        self.conv, self.training = conv, conv.training
        # The branch joins a trained convolution on its device, and in its precision.
        if (weight := next(conv.parameters(), None)) is not None:
            self.pairs.to(weight.device, weight.dtype)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Return what ``conv`` does. Of a tuple, as with attention weights, the first is corrected."""
        given = dict(zip(self._names, args, strict=False)) | kwargs
        if self.edge_dim and "edge_attr" not in self._names:
            kwargs.pop("edge_attr", None)
        edge_attr = given.get("edge_attr") if self.edge_dim else None
        arguments = given.get(self._names[0]), given.get("edge_index"), given.get("edge_weight")
        flow = getattr(self.conv, "flow", "source_to_target")
        graph = self._read(*arguments, edge_attr, None, None, size=given.get("size"), flow=flow)

        result = self.conv(*args, **kwargs)
        out = result[0] if isinstance(result, tuple) else result
        correction = self._output(graph, self.pairs(graph, out.size(-1)))
        if out.shape != correction.shape:
            raise ValueError(
                f"{type(self.conv).__name__} returns shape {list(out.shape)}, expected "
                f"{list(correction.shape)}: WithPairs corrects one row for each node"
            )
        out = out + correction.to(out.dtype)
        return (out, *result[1:]) if isinstance(result, tuple) else out

    def footprint(self) -> Footprint:
        """Return the formula for what the branch needs. The convolution is not counted."""
        return self.pairs.footprint()

    def _readers(self) -> dict[str, tuple[int, tuple[str, ...]]]:
        return {"pairs.lin_nodes": (0, ("in_channels",)), "pairs.lin_edges": (0, ("edge_dim",))}

    # Scripts and PyG's containers read and set attributes of their convolutions.

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or "conv" not in vars(self).get("_modules", ()):
                raise
            return getattr(self.conv, name)

    def __setattr__(self, name: str, value: Any) -> None:
        conv = vars(self).get("_modules", {}).get("conv")
        if conv is None or name.startswith("_") or name in dir(self) or not hasattr(conv, name):
            super().__setattr__(name, value)
        else:
            setattr(conv, name, value)

    def _argument(self, name: str, default: Any) -> Any:
        return getattr(self, name)


def _argument_names(conv: Module) -> tuple[str, ...]:
    """Return the names of the convolution's arguments, once it is known to be one."""
    if not isinstance(conv, Module):
        raise TypeError(f"conv is {conv!r}, expected a module such as GCNConv(16, 32)")
    names = (
        conv._names if isinstance(conv, WithPairs) else tuple(signature(conv.forward).parameters)
    )
    if "edge_index" not in names[1:]:
        raise TypeError(
            f"{type(conv).__name__} takes ({', '.join(names)}), expected node features and an "
            f"edge_index. In a heterogeneous model, wrap the convolution of each relation"
        )
    return names


def _guess_widths(conv: Module) -> tuple[Any, int]:
    """Return the likely widths of the input and the output, or -1.

    With them the branch has its weights at once, so they can be counted, copied or distributed
    before the first call. That call corrects a wrong guess.
    """
    inside = getattr(conv, "nn", conv)
    parts = inside.modules() if isinstance(inside, Module) else ()
    weights = [part.weight for part in parts if isinstance(part, torch.nn.Linear | Linear)]
    sized = [w for w in weights if not torch.nn.parameter.is_lazy(w)] if weights else []
    first = sized[0].size(1) if sized and sized[0] is weights[0] else -1
    last = sized[-1].size(0) if sized and sized[-1] is weights[-1] else -1
    in_channels = getattr(conv, "in_channels", getattr(conv, "channels", first))
    out_channels = getattr(conv, "out_channels", getattr(conv, "channels", last))
    widths = in_channels if isinstance(in_channels, tuple | list) else [in_channels]
    heads = getattr(conv, "heads", 1) if getattr(conv, "concat", False) else 1
    is_known = len(widths) <= 2 and all(map(_is_width, widths))
    return in_channels if is_known else -1, out_channels * heads if _is_width(out_channels) else -1


def _is_width(value: Any) -> bool:
    return isinstance(value, int) and value > 0
