"""Turn the modules and the weights that versions 0.4 and 0.9 stored into today's.

Their ``KroneckerGNN`` held the layers of its head itself, and one epsilon for all its blocks. The
weights are in the same order today, so an optimiser's saved state still fits.
"""

from typing import Any

from torch import Tensor
from torch.nn import Identity, Module

from pyg_univgnn import nn
from pyg_univgnn._migrate.names import Discarded

HEAD_LAYERS = "jk", "lin_nodes", "readout", "lin_hidden"

MOVED_WEIGHTS = {"links": "head"} | {name: f"head.{name}" for name in HEAD_LAYERS}

BLOCK_DEFAULTS = {"norm": "graph", "product": "pairs", "gated": False, "state_order": 2}
MODEL_DEFAULTS = {"node_channels": 0, "walk_length": 0, "state_order": 2, "ckpt_grad": False}
"""Version 0.4 had none of these options."""

EPS = 0.02


def upgrade_weights(model: Any, state_dict: dict[str, Any], prefix: str) -> None:
    """Rename the weights of a ``KroneckerGNN`` in place, and hand its epsilon to its blocks."""
    if not isinstance(model, nn.KroneckerGNN):
        return
    for old, new in MOVED_WEIGHTS.items():
        if not hasattr(model, old):  # A user's subclass may have a layer of that name.
            for key in [key for key in state_dict if key.startswith(f"{prefix}{old}.")]:
                state_dict[prefix + new + key.removeprefix(prefix + old)] = state_dict.pop(key)
    if getattr(model.head, "act", None) is model.act:  # An activation can have weights too.
        for key in [key for key in state_dict if key.startswith(f"{prefix}act.")]:
            state_dict.setdefault(f"{prefix}head.{key.removeprefix(prefix)}", state_dict[key])
    state = state_dict.get(f"{prefix}_extra_state")
    is_number = isinstance(state, float) or (isinstance(state, Tensor) and not state.dim())
    if is_number and model._saves_record():
        del state_dict[f"{prefix}_extra_state"]
        if not getattr(state, "is_meta", False):
            # A cast to float32 has changed digits that were never meant.
            _set_eps(model, float(f"{float(state):.7g}"))  # type: ignore[arg-type]


def upgrade_module(module: Any) -> None:
    """Complete a module that has just been unpickled. Those inside it are already complete."""
    attributes = vars(module)
    for name in [name for name, value in attributes.items() if isinstance(value, Discarded)]:
        del attributes[name]
    if isinstance(module, nn.KroneckerBlock):
        attributes.update(BLOCK_DEFAULTS | {"eps": EPS} | attributes)
    if isinstance(module, nn.KroneckerGNN) and "_eps" in attributes:
        _upgrade_model(module)


def _upgrade_model(model: Any) -> None:
    attributes, parts = vars(model), model._modules
    attributes.update(MODEL_DEFAULTS | attributes)
    _set_eps(model, attributes.pop("_eps"))
    is_local = model.hops is not None
    model.rows = "sum" if attributes.pop("_sums_rows", False) else "scaled" if is_local else "mean"
    for name in "tuples", "lin_hops", "features", "wide_path":
        if name not in parts:
            attributes[name] = None
    if model.wide_path is not None:
        model.wide_path.rows = model.rows
    if model.level == "link":
        head, last = parts.pop("links"), Identity()
        head.out_channels = model.out_channels
    else:
        head, last = _gather_head(model), parts.pop("lin_out")
    model.head, model.lin_out = head, last


def _gather_head(model: Any) -> Module:
    """Return a head that holds the layers which the model held itself."""
    kinds = {"node": nn.NodeHead, "graph": nn.GraphHead}
    head: Any = Module.__new__(kinds.get(model.level, nn.PairHead))
    Module.__init__(head)
    head.training, head.act, head.dropout = model.training, model.act, model.dropout or 0
    for name in HEAD_LAYERS:
        vars(model).pop(name, None)
        setattr(head, name, model._modules.pop(name, None))
    head.rows, head.reads_pairs = model.rows, head.lin_hidden is not None
    head.at_edges, head.normalises = model.level == "edge", model.hops is not None
    width = 2 * model.hidden_channels
    head.out_channels = getattr(model.lin_out, "in_features", width)
    return head


def _set_eps(model: Any, eps: float) -> None:
    for block in model.blocks.modules():
        if isinstance(block, nn.KroneckerBlock):
            vars(block).update(eps=eps, _unstated={**block._unstated, "eps": eps})
