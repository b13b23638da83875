"""Open what versions 0.4 and 0.9 stored. No other part of the package knows of those versions."""

from importlib import import_module
from typing import Any


def upgrade_module(module: Any) -> None:
    """Complete a module that has just been unpickled."""
    import_module(f"{__name__}.modules").upgrade_module(module)


def upgrade_weights(module: Any, state_dict: dict[str, Any], prefix: str) -> None:
    """Bring the weights that a module is about to load up to date, in place."""
    import_module(f"{__name__}.modules").upgrade_weights(module, state_dict, prefix)
