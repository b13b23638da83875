"""Turn the modules and the weights that versions 0.4 and 0.9 stored into today's.

Their ``KroneckerGNN`` held the layers of its head itself, and one epsilon for all its blocks. The
weights are in the same order today, so an optimiser's saved state still fits. Neither version had
``max_degree``: a pickled module finds None in its class, and weights bring None as their option.
"""

from collections import defaultdict
from typing import Any

from torch import Tensor
from torch.nn import Module

from pyg_univgnn import nn
from pyg_univgnn._migrate import HEAD_LAYERS, conv, defaults
from pyg_univgnn._migrate.names import Discarded
from pyg_univgnn.nn._part import KEY

BLOCK_DEFAULTS = {"norm": "graph", "product": "pairs", "gated": False, "state_order": 2}
MODEL_DEFAULTS = {"node_channels": 0, "walk_length": 0, "state_order": 2, "ckpt_grad": False}
"""Version 0.4 had none of these options."""

EPS = 0.02


def upgrade_weights(model: Any, state_dict: dict[str, Any], prefix: str) -> None:
    """Rebuild a module that is about to load old weights, and rename those in place."""
    if isinstance(model, nn.KroneckerConv):
        conv.upgrade_weights(model, state_dict, prefix)
    if not isinstance(model, nn.KroneckerGNN):
        return
    # The names of the head give away a file whose epsilon was filtered out.
    has_old_head = model.level != "link" and _rename_head(model, state_dict, prefix)
    extra_state = state_dict.get(prefix + KEY)
    if has_old_head or _is_eps(extra_state) or _is_old_subclass(model, state_dict, prefix):
        defaults.restore_parts(model)
        defaults.restore_options(model, state_dict, prefix)
    elif defaults.is_marked(model, state_dict, prefix):
        defaults.restore_parts(model)
    _refuse_filtered(model, state_dict, prefix)


def _is_old_subclass(model: Any, state_dict: dict[str, Any], prefix: str) -> bool:
    """Such a file has a state of the subclass's own in place of the epsilon, and no records."""
    blocks = [key for key in state_dict if key.startswith(f"{prefix}blocks.")]
    saves_records = any(isinstance(part, nn.KroneckerBlock) for part in model.blocks.modules())
    lacks_records = saves_records and blocks and not any(key.endswith(KEY) for key in blocks)
    return bool(lacks_records) and not model._saves_record() and prefix + KEY in state_dict


def refuse_eps(model: Any, state: Any) -> None:
    """``functional_call`` sets a file's entries one by one, and cannot change the defaults."""
    if isinstance(model, nn.KroneckerGNN) and _is_eps(state) and defaults.MARK not in vars(model):
        raise RuntimeError(
            "these weights are of version 0.4 or 0.9, which had other defaults. Load them with "
            "load_state_dict first"
        )


def _rename_head(model: Any, state_dict: dict[str, Any], prefix: str) -> bool:
    """Move the weights that a model held itself into its head. Return whether it held any."""
    has_moved = False
    for key in [key for key in state_dict if key.startswith(prefix)]:
        layer = key.removeprefix(prefix).partition(".")[0]
        moved = f"{prefix}head.{key.removeprefix(prefix)}"
        if layer in HEAD_LAYERS and not hasattr(model, layer):  # A subclass may use the name.
            state_dict[moved], has_moved = state_dict.pop(key), True
        elif layer == "act" and getattr(model.head, "act", None) is model.act:
            state_dict.setdefault(moved, state_dict[key])  # An activation can have weights too.
    return has_moved


def _refuse_filtered(model: Any, state_dict: dict[str, Any], prefix: str) -> None:
    """A filter that keeps what fits ``model.state_dict()`` drops all that shows a file's age."""
    is_loaded: dict[str, list[bool]] = defaultdict(list)
    for name, weight in model.named_parameters():
        is_foreign = defaults.is_foreign(weight, state_dict.get(prefix + name))
        is_loaded[name.partition(".")[0]].append(is_foreign)
    blocks, head, last = (is_loaded[name] for name in ("blocks", "head", "lin_out"))
    is_ours = isinstance(getattr(model, "head", None), nn.NodeHead | nn.GraphHead | nn.PairHead)
    if is_ours and head and last and all(blocks + last) and not any(head):
        raise RuntimeError(
            "these weights have lin_out, but nothing of the head before it. Versions 0.4 and 0.9 "
            "saved that under other names, which a filter by today's names drops. Load the file "
            "whole, or drop only the keys that do not fit. For a new head, drop lin_out too"
        )
    is_stated = model._stated is None or "walk_length" in model._stated
    has_body = all(blocks) and any(is_loaded["embedding"])
    if model.walk_length and not is_stated and has_body and not any(is_loaded["features"]):
        raise RuntimeError(
            "these weights have nothing for the walks that this model has by default. If they are "
            "of version 0.4 or 0.9, keep their _extra_state, by which the model takes the defaults "
            "of those versions. Otherwise build it with the walk_length that trained them"
        )


def _is_eps(state: Any) -> bool:
    return isinstance(state, float) or (isinstance(state, Tensor) and not state.dim())


def take_extra_state(model: Any, state: Any) -> bool:
    """Return whether the state is one number, which was the epsilon of all the blocks."""
    is_number = _is_eps(state)
    if is_number and isinstance(model, nn.KroneckerGNN) and not getattr(state, "is_meta", False):
        _set_eps(model, float(f"{float(state):.7g}"))  # A cast may have changed its last digits.
    if is_number and isinstance(model, nn.KroneckerGNN):
        model._follow({"max_degree": None}, model._options)  # A stated cap is refused.
    return is_number


def upgrade_module(module: Any) -> None:
    """Complete a module that has just been unpickled. Those inside it are already complete."""
    attributes = vars(module)
    for name in [name for name, value in attributes.items() if isinstance(value, Discarded)]:
        del attributes[name]
    if isinstance(module, nn.KroneckerBlock):
        attributes.update(BLOCK_DEFAULTS | {"eps": EPS, "pace": 1.0} | attributes)
    if isinstance(module, nn.WidePath):
        attributes.setdefault("adapts", False)
    if isinstance(module, nn.KroneckerConv):
        conv.upgrade_pickled(module)
    if isinstance(module, nn.KroneckerGNN) and "_eps" in attributes:
        _upgrade_model(module)


def _upgrade_model(model: Any) -> None:
    attributes = vars(model)
    attributes.update(MODEL_DEFAULTS | attributes)
    _set_eps(model, attributes.pop("_eps"))
    defaults.mark(model)
    is_local = model.hops is not None
    model.rows = "sum" if attributes.pop("_sums_rows", False) else "scaled" if is_local else "mean"
    if model.node_channels:
        model.wide_path.rows = model.rows
    if model.level == "link":
        return
    # The head goes just before lin_out, so that the weights stay in their order.
    head, parts = _gather_head(model), {}
    if "head" in model._modules:
        head = _TwoHeads(head, model.head)
    for name, part in model._modules.items():
        if name == "lin_out":
            parts["head"] = head
        parts["own_head" if name == "head" else name] = part
    model._modules = type(model._modules)(parts)


def _gather_head(model: Any) -> Module:
    """Return a head with the layers that the model held. Any others of their names are a user's."""
    kinds = {"node": nn.NodeHead, "graph": nn.GraphHead}
    head: Any = Module.__new__(kinds.get(model.level, nn.PairHead))
    Module.__init__(head)
    head.training, head.act, head.dropout = model.training, model.act, model.dropout or 0
    head.rows, head.reads_pairs = model.rows, not (model.node_channels and model.level == "node")
    head.pace = 1.0
    head.at_edges, head.normalises = model.level == "edge", model.hops is not None
    head.out_channels = getattr(model.lin_out, "in_features", 2 * model.hidden_channels)
    was_built = {
        "jk": vars(model).pop("jk_mode", None) not in (None, "last"),
        "lin_nodes": head.reads_pairs and model.level in kinds,
        "readout": not vars(model).pop("_sums_nodes", True),
        "lin_hidden": head.reads_pairs,
    }
    for name in HEAD_LAYERS:
        setattr(head, name, model._modules.pop(name) if was_built[name] else None)
    return head


class _TwoHeads(Module):
    """Stands for our head and for a user's own layer, if their subclass called that ``head``."""

    def __init__(self, ours: Any, theirs: Module) -> None:
        super().__init__()
        self.ours, self.reads_all_layers = ours, ours.reads_all_layers
        vars(self)["theirs"] = theirs  # The model holds its weights, as own_head.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        is_ours = args and isinstance(args[0], nn.GraphInput)
        return (self.ours if is_ours else vars(self)["theirs"])(*args, **kwargs)


def _set_eps(model: Any, eps: float) -> None:
    for block in model.blocks.modules():
        if isinstance(block, nn.KroneckerBlock):
            vars(block).update(eps=eps, _unstated={**block._unstated, "eps": eps})
