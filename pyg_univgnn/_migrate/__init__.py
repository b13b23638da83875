"""Open what versions 0.4 and 0.9 stored. No other part of the package knows of those versions."""

from importlib import import_module
from typing import Any

HEAD_LAYERS = "jk", "lin_nodes", "readout", "lin_hidden"
"""The layers that ``KroneckerGNN`` held itself."""


def upgrade_module(module: Any) -> None:
    """Complete a module that has just been unpickled."""
    import_module(f"{__name__}.modules").upgrade_module(module)


def upgrade_weights(module: Any, state_dict: dict[str, Any], prefix: str) -> None:
    """Bring the weights that a module is about to load up to date, in place."""
    import_module(f"{__name__}.modules").upgrade_weights(module, state_dict, prefix)


def take_extra_state(module: Any, state: Any) -> bool:
    """Return whether ``state`` is the epsilon that a release saved, and if so hand it on."""
    return import_module(f"{__name__}.modules").take_extra_state(module, state)


def refuse_old(model: Any, name: str, value: Any) -> None:
    """Refuse to set a layer that has moved into the head, or an old file's epsilon."""
    if name == "_extra_state":
        import_module(f"{__name__}.modules").refuse_eps(model, value)
    head = vars(model).get("_modules", {}).get("head")
    if name in HEAD_LAYERS and getattr(head, name, None) is not None:
        raise AttributeError(f"{name} is now part of the head; set model.head.{name}")
