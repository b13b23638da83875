"""Save with the weights those options that change what they compute, but not their names."""

from collections.abc import Iterable, Mapping
from functools import wraps
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module

from pyg_univgnn.data.tracing import Function
from pyg_univgnn.nn.activation import resolve_name
from pyg_univgnn.nn.option_record import decode, describe, encode, rebuild, same

KEY = "_extra_state"
"""Torch's name for the result of ``get_extra_state``."""


class SavedOptions(Module):
    """Loaded weights bring their options. One that was left at its default follows them, and one
    that the caller stated must agree with them.
    """

    _options: tuple[str, ...] = ()
    """Those that are saved. The modules inside this one save their own."""

    _unstated: Mapping[str, Any] = {}
    """The values of those that may follow. One that no longer has its value was set by hand."""

    def get_extra_state(self) -> Tensor:
        """The options, as a tensor on the device of the weights."""
        device = next(self.parameters(), torch.empty(0)).device
        return encode({name: self._option(name) for name in self._options}, device)

    def set_extra_state(self, state: Tensor) -> None:
        """Follow the options from :meth:`get_extra_state`, or raise an error that names one."""
        self._follow(decode(state), self._body_options())

    def _option(self, name: str) -> Any:
        return describe(getattr(self, name))

    def _body_options(self) -> Iterable[str]:
        """Those that hold whichever of the weights are loaded."""
        return self._options

    def _head_options(self, loaded: set[str]) -> Iterable[str]:
        """The others, as far as these weights depend on them. A new head is free to differ."""
        return ()

    def _adopt(self, name: str, value: Any) -> bool:
        """Change an option, and return whether that was possible."""
        if name != "act":
            setattr(self, name, value)
            return True
        if (act := rebuild(value, resolve_name)) is None:
            return False
        old, parts = self.act, [m for m in self.modules() if not isinstance(m, SavedOptions)]
        for part in self, *parts:
            if (vars(part) | part._modules).get("act") is old:
                del part.act  # Torch would not put a function in the place of a module.
                part.act = act.train(self.training) if isinstance(act, Module) else act
        return True

    def _follow(self, saved: Mapping[str, Any], names: Iterable[str]) -> None:
        own = {name: self._option(name) for name in names if name in saved}
        differing = [name for name, value in own.items() if not same(value, saved[name])]
        stated = [name for name in differing if not same(own[name], self._unstated.get(name, ...))]
        for name in stated or differing:
            if stated or not self._adopt(name, saved[name]):
                theirs, ours = (_shown(each[name]) for each in (saved, own))
                raise RuntimeError(
                    f"these weights were saved with {name}={theirs}, but this "
                    f"{type(self).__name__} has {'another ' * (ours == theirs)}{name}={ours}, and "
                    f"would compute something else. Build it with their {name}. To load them all "
                    f"the same, drop the keys that end in {KEY}, and pass strict=False"
                )
            self._unstated = {**self._unstated, name: self._option(name)}

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        record, missing_keys = state_dict.get(prefix + KEY), args[2]
        if isinstance(record, Tensor) and record.numel() > 1:
            loaded = {name for name, _ in self.named_parameters() if prefix + name in state_dict}
            self._follow(decode(record), self._head_options(loaded))
        elif prefix + KEY in missing_keys:
            missing_keys.remove(prefix + KEY)  # Files of version 0.9 and before have none.


def notes_defaults(constructor: Function) -> Function:
    """Decorate an ``__init__``, so that the options which its caller leaves out can follow."""

    @wraps(constructor)
    def construct(self: Module, *args: Any, **options: Any) -> None:
        constructor(self, *args, **options)
        # With these two, None asks for the default.
        stated = {k for k, v in options.items() if v is not None or k not in ("norm", "product")}
        stated |= {"level", "in_order", "out_order"}  # They say what a call takes and returns.
        for part in self.modules():
            if isinstance(part, SavedOptions):
                part._unstated = {k: part._option(k) for k in part._options if k not in stated}

    return cast(Function, construct)


def _shown(value: Any) -> str:
    return value.rpartition(" #")[0] if isinstance(value, str) and " #" in value else repr(value)
