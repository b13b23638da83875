"""Give a ``KroneckerGNN`` the defaults of versions 0.4 and 0.9, before it loads their weights.

Only the options that its caller left out change. The model is then marked, and saves that mark
among its options, so that another model with the same arguments can load what it saves.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch_geometric.nn import JumpingKnowledge

from pyg_univgnn import nn
from pyg_univgnn._migrate.parts import replace_in_optimizers
from pyg_univgnn.nn._option_record import decode, describe, same
from pyg_univgnn.nn._part import Part
from pyg_univgnn.nn._weights import resize

MARK, VERSION = "_defaults_of", "0.9"


def mark(model: Any) -> None:
    vars(model).update({MARK: VERSION, "_whole_options": (*type(model)._whole_options, MARK)})


def is_marked(model: Any, record: Any) -> bool:
    """Return whether this entry of a ``state_dict`` is the record of a marked model."""
    return model._is_record(record) and MARK in decode(record)


def restore_options(model: Any, loads_head: bool) -> None:
    """Change the options that have no parts of their own. A new head keeps today's readout."""
    old = {"act": describe(torch.nn.ReLU()), "gated": False, "adapts": False, "max_degree": None}
    old |= {"readout": "sum"} if loads_head else {}
    for part in [part for part in model.modules() if isinstance(part, Part)]:
        for name in old.keys() & part._unstated.keys():
            if same(part._option(name), part._unstated[name]):
                part._follow(old, [name])


@torch.inference_mode(False)
def restore_parts(model: Any) -> None:
    """Remove the walks, and give a local model of graphs its wide path."""
    mark(model)
    if model._stated is None:  # It was pickled by one of those versions.
        return
    before = list(model.parameters())
    if "walk_length" not in model._stated and model.walk_length:
        model.walk_length = 0
        del model.features
    if "node_channels" not in model._stated and model.hops and not model.node_channels:
        _add_wide_path(model, next(model.embedding.parameters()))
    after = list(model.parameters())
    gone, new = _lacking(before, after), _lacking(after, before)
    if gone or new:
        replace_in_optimizers(gone, new, after, beside=model.embedding.parameters())


def _add_wide_path(model: Any, like: Tensor) -> None:
    """Its weights are drawn, since the file may lack some, but not from the caller's numbers."""
    width, depth, head = model.hidden_channels, model.num_layers, model.head
    wide = model.node_channels = max(2 * width, 64)
    features = -1 if model.in_channels == -1 else model.in_channels + model.graph_dim
    options = {"rows": model.rows, "dropout": model.dropout, "act": model.act}
    # A lazy weight cannot be moved to the meta device, only made there.
    with torch.random.fork_rng([]), torch.device("meta" if like.is_meta else "cpu"):
        model.wide_path = _set_up(nn.WidePath(features, wide, width, depth, **options), model, like)
        if isinstance(head, nn.GraphHead):
            jk = getattr(head.jk, "mode", None)
            if resize(head.lin_nodes, (2 * width + wide) * (depth if jk == "cat" else 1)):
                head.lin_nodes.reset_parameters()
            if jk == "lstm":
                head.jk = _set_up(JumpingKnowledge(jk, 2 * width + wide, depth), model, like)

    # The path comes just before the head, so that the weights are in their old order.
    names = [name for name in model._modules if name != "wide_path"]
    names.insert(names.index("head"), "wide_path")
    model._modules = type(model._modules)((name, model._modules[name]) for name in names)


def _set_up(new: Module, model: Any, like: Tensor) -> Module:
    """Return a new part as it would be by now, had the model been built with it."""
    for part in new.modules():
        if isinstance(part, Part):
            part._ruled_out = model._ruled_out
            part._unstated = {
                k: v for k, v in part._saved_options().items() if k not in model._stated
            }
    for weight in new.parameters():
        weight.requires_grad = like.requires_grad
    return new.to(like.device, like.dtype).train(model.training)


def _lacking(weights: list[Parameter], others: list[Parameter]) -> list[Parameter]:
    known = set(map(id, others))
    return [weight for weight in weights if id(weight) not in known]
