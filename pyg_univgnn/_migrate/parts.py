"""Give a module the parts that an old file needs, after the caller has already set it up."""

import gc
from collections.abc import Iterable

import torch
from torch.nn import Parameter
from torch.optim import Optimizer


def replace_in_optimizers(
    old: list[Parameter],
    new: list[Parameter],
    order: list[Parameter],
    beside: Iterable[Parameter] = (),
) -> None:
    """Put the new weights into each optimiser that was built before the file was loaded.

    It would otherwise train none of them, and its own saved state would not fit. Where biases and
    matrices are in separate groups, as for weight decay, each new weight joins its kind. The
    layer's weights, a subclass's among them, end up in the given ``order``. The new ones go to the
    groups of the ``old`` ones, and of those ``beside`` them, which stay.
    """
    replaced, layer = set(map(id, [*old, *beside])), set(map(id, old + order))
    for optimizer in (each for each in gc.get_objects() if issubclass(type(each), Optimizer)):
        groups = vars(optimizer).get("param_groups", ())
        held = [(g, w) for g in groups for w in g["params"] if id(w) in replaced]
        homes = {_is_matrix(weight): group for group, weight in reversed(held)}
        for group in {id(group): group for group, _ in held}.values():
            weights = group["params"]
            joining = [w for w in new if homes.get(_is_matrix(w), held[0][0]) is group]
            members = set(map(id, weights + joining))
            place = next(k for k, weight in enumerate(weights) if id(weight) in layer)
            others = [weight for weight in weights[place:] if id(weight) not in layer]
            weights[place:] = [weight for weight in order if id(weight) in members] + others
            group.pop("param_names", None)
        for weight in old if held else ():
            optimizer.state.pop(weight, None)


def _is_matrix(weight: Parameter) -> bool:
    return torch.nn.parameter.is_lazy(weight) or weight.dim() > 1
