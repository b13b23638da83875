"""Give a ``KroneckerGNN`` the defaults of versions 0.4 and 0.9, before it loads their weights.

Only the options that its caller left out change. The model is then marked, and saves that mark
among its options, so that another model with the same arguments can load what it saves.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn import JumpingKnowledge

from pyg_univgnn import nn
from pyg_univgnn._migrate.parts import replace_in_optimizers
from pyg_univgnn.nn._option_record import decode, describe, same
from pyg_univgnn.nn._part import KEY, Part, share_memory
from pyg_univgnn.nn._weights import rescale, resize

MARK, VERSION = "_defaults_of", "0.9"


def mark(model: Any) -> None:
    """The blocks get the mark too, since a subclass may save a state in place of its record."""
    for part in [part for part in (model, *model.blocks) if isinstance(part, Part)]:
        vars(part).update({MARK: VERSION, "_whole_options": (*type(part)._whole_options, MARK)})


def is_marked(model: Any, state_dict: dict[str, Any], prefix: str) -> bool:
    """Return whether a marked model saved these weights."""
    holder = "" if model._saves_record() else "blocks.0."
    record = state_dict.get(prefix + holder + KEY)
    return isinstance(record, Tensor) and record.dim() > 0 and MARK in decode(record)


def is_foreign(weight: Tensor, saved: Any) -> bool:
    """Return whether a dict has a value for the weight, and not from the model's own dict."""
    return saved is not None and not share_memory(weight, saved)


def restore_options(model: Any, state_dict: dict[str, Any], prefix: str) -> None:
    """Change the options that have no parts of their own."""
    old = {"act": describe(torch.nn.ReLU()), "gated": False, "adapts": False, "max_degree": None}
    for path, part in model.named_modules():
        if not isinstance(part, Part):
            continue
        # A part whose layers the file lacks keeps the readout and the pace they were drawn for.
        is_loaded = [
            is_foreign(weight, state_dict.get(f"{prefix}{path}.{name}"))
            for name, weight in part.named_parameters()
            if name.startswith(("lin_hidden.", "lin_pair."))
        ]
        is_new = is_loaded and not any(is_loaded)
        options = old if is_new else old | {"readout": "sum"}
        for name in options.keys() & part._unstated.keys():
            if same(part._option(name), part._unstated[name]):
                part._follow(options, [name])
        if not is_new:
            part._follow({"pace": 1.0}, part._options)  # A stated pace is refused.


@torch.inference_mode(False)
def restore_parts(model: Any) -> None:
    """Remove the walks, and give a local model of graphs its wide path."""
    mark(model)
    if model._stated is None:  # It was pickled by one of those versions.
        return
    if "walk_length" not in model._stated and model.walk_length:
        walks, model.walk_length = list(model.features.parameters()), 0
        del model.features
        replace_in_optimizers(walks, [], list(model.parameters()))
    if "node_channels" not in model._stated and model.hops and not model.node_channels:
        _add_wide_path(model, next(model.embedding.parameters()))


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
                rescale(head.lin_nodes, 1 / head.pace)
            if head.jk is not None and jk == "lstm":
                old, wider = [*head.jk.parameters()], JumpingKnowledge(jk, 2 * width + wide, depth)
                head.jk = _set_up(wider, model, old[0])
                replace_in_optimizers(old, [*wider.parameters()], [*model.parameters()])

    # The path comes just before the head, so that the weights are in their old order.
    names = [name for name in model._modules if name != "wide_path"]
    names.insert(names.index("head"), "wide_path")
    model._modules = type(model._modules)((name, model._modules[name]) for name in names)
    new, beside = list(model.wide_path.parameters()), model.embedding.parameters()
    replace_in_optimizers([], new, list(model.parameters()), beside)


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
