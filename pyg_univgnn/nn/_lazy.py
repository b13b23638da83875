"""``in_channels=-1`` and ``edge_dim=-1``: widths from the first call, or from saved weights.

A module lists its *readers*, the first layers whose width depends on those two. Each is an
``EquivariantLinear`` or PyG's ``Linear``. To *settle* one is to give it its width and draw it.
A reader of no channels is removed, unless it is a ``Projection``, or the module lists it among its
``_constant_readers``, which then read a column of ones.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from pyg_univgnn._algebra.options import LAZY
from pyg_univgnn._batch.tracing import uncompiled
from pyg_univgnn.nn._weights import Projection, materialize
from pyg_univgnn.nn.layers.linear import EquivariantLinear

Readers = dict[str, tuple[int, tuple[str, ...]]]
"""By its name, each reader's width: a number, plus the module's attributes that are listed."""


@uncompiled
@torch.no_grad()
def settle(module: Any, **found: int) -> None:
    """Settle each of the widths that was ``found``, if it is lazy. Loaded weights are kept."""
    loaded = [
        (weight, weight.clone())
        for name, weight in module.named_parameters()
        if name in module._loaded_while_lazy and not is_lazy(weight)
    ]
    found = {name: width for name, width in found.items() if getattr(module, name) == LAZY}
    widths = _widths(module) | found
    for name, (extra, sources) in _readers(module).items():
        if all(widths[source] != LAZY for source in sources):
            _settle_reader(module, name, extra, sum(widths[source] for source in sources))
    for name, width in found.items():
        setattr(module, name, width)
    for weight, values in loaded:
        weight.copy_(values)


def settle_from_weights(module: Any, state_dict: Mapping[str, Any], prefix: str) -> None:
    """Settle the widths that these weights show.

    A reader of both widths shows only their sum. If both are lazy, the first call splits it.
    """
    weights = {
        name.removeprefix(prefix): weight
        for name, weight in state_dict.items()
        if name.startswith(prefix) and isinstance(weight, Tensor)
    }
    widths, readers, found = _widths(module), _readers(module), {}
    for name, (extra, sources) in readers.items():
        weight, unknown = weights.get(f"{name}.weight"), [s for s in sources if widths[s] == LAZY]
        if weight is not None and not is_lazy(weight) and len(unknown) == 1:
            known = sum(widths[source] for source in sources if source not in unknown)
            found[unknown[0]] = max(weight.size(1) - extra - known, 0)
    # If all that is lacking are the readers of x alone, the saved module had no x.
    lacking = {name for name, _ in module.named_parameters()} - set(weights)
    removable = [name for name in readers if not readers[name][0] and _is_removable(module, name)]
    if lacking and lacking == {f"{name}.weight" for name in removable}:
        found["in_channels"] = 0
    settle(module, **found)
    # A module that was saved while lazy has biases that were never drawn, so those are not kept.
    if not any(map(is_lazy, state_dict.values())):
        module._loaded_while_lazy |= set(weights)


def _readers(module: Any) -> Readers:
    parts = dict(module.named_modules())
    return {name: width for name, width in module._readers().items() if name in parts}


def _reads_constant(module: Any, name: str) -> bool:
    return name in getattr(type(module), "_constant_readers", ())


def _is_removable(module: Any, name: str) -> bool:
    return not (isinstance(module.get_submodule(name), Projection) or _reads_constant(module, name))


def _widths(module: Any) -> dict[str, int]:
    return {"in_channels": module.in_channels, "edge_dim": module.edge_dim or 0}


def _settle_reader(module: Any, name: str, extra: int, channels: int) -> None:
    layer, width = module.get_submodule(name), extra + channels
    if _reads_constant(module, name):
        width = max(width, 1)
    if layer.in_channels == width:
        return
    if layer.in_channels != LAZY:
        raise ValueError(
            f"x and edge_attr have {channels} channels, but the loaded weights are for "
            f"{layer.in_channels - extra} in all"
        )
    if isinstance(layer, Projection):
        return layer.resize(width, module._first_weight())
    if not width:
        setattr(module, name, None)  # It would have nothing to read.
        return
    if isinstance(layer, EquivariantLinear):
        layer._settle(width)
    else:
        materialize(layer.weight, (layer.out_channels, width), module._first_weight())
        layer.in_channels = width
    module._draw_reader(name)
