"""Show a module as the call that builds it."""

from inspect import signature
from typing import Any

from pyg_univgnn.nn._activation import find_activation
from pyg_univgnn.nn._option_record import describe, same, shown
from pyg_univgnn.nn._part import Part, own_class


def constructor_call(module: Any) -> str:
    """Return the call that builds a ``PyGModule``, with each option that is not a default."""
    # Loaded weights may have changed an option, so the parts know its value best.
    parts = [part for part in module.modules() if isinstance(part, Part)]
    saved = {k: v for part in reversed(parts) for k, v in part._saved_options().items()}
    defaults, arguments = module._defaults(), []
    for name, parameter in signature(own_class(module)).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            continue
        default = defaults.get(name, parameter.default)
        default = describe(find_activation(default)) if name == "act" else default
        value = saved[name] if name in saved else module._argument(name, default)
        if default is parameter.empty or name == "out_channels":
            arguments.append(shown(value))
        elif not same(value, default):
            arguments.append(f"{name}={shown(value)}")
    return f"{type(module).__name__}({', '.join(arguments)})"
