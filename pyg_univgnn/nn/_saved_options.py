"""Save with the weights those options that change what they compute, but not their names."""

from collections.abc import Iterable, Mapping
from functools import wraps
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from pyg_univgnn._batch.tracing import Function, is_traced
from pyg_univgnn.nn._activation import resolve_name
from pyg_univgnn.nn._option_record import decode, describe, encode, rebuild, same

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

    def _follow(self, saved: Mapping[str, Any], names: Iterable[str], may: bool = True) -> None:
        """Adopt the saved values of these options, where that ``may`` be done, or refuse them."""
        own = {name: self._option(name) for name in names if name in saved}
        differing = [name for name, value in own.items() if not same(value, saved[name])]
        defaults = self._unstated if may else {}
        stated = [name for name in differing if not same(own[name], defaults.get(name, ...))]
        for name in stated or differing:
            if stated or not self._adopt(name, saved[name]):
                theirs, ours = (_shown(each[name]) for each in (saved, own))
                to_drop = f"the keys that end in {KEY}"
                to_drop = to_drop if name in self._body_options() else "the weights of the head"
                raise RuntimeError(
                    f"these weights were saved with {name}={theirs}, but this "
                    f"{type(self).__name__} has {'another ' * (ours == theirs)}{name}={ours}, and "
                    f"would compute something else. Build it with the arguments that trained them. "
                    f"To differ on purpose, drop {to_drop}, and pass strict=False"
                )
            self._unstated = {**self._unstated, name: self._option(name)}

    def __setattr__(self, name: str, value: Any) -> None:
        # functional_call sets each entry of a state_dict, and only for the length of one call.
        if name == KEY and self._is_record(value) and not is_traced():
            self._follow(decode(value), self._options, may=False)
        super().__setattr__(name, value)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        key, missing_keys = prefix + KEY, args[2]
        if key in missing_keys and self._saves_record():
            missing_keys.remove(key)  # Files of version 0.9 and before have none.
        has_head = set(self._options) != set(self._body_options())
        if has_head and self._is_record(record := state_dict.get(key)):
            self._follow(decode(record), self._head_options(self._loaded(state_dict, prefix)))

    def _saves_record(self) -> bool:
        """A subclass may save a state of its own instead."""
        return type(self).get_extra_state is SavedOptions.get_extra_state

    def _is_record(self, state: Any) -> bool:
        """Up to version 0.9, the only state was one number, the epsilon of ``KroneckerGNN``."""
        return self._saves_record() and isinstance(state, Tensor) and state.numel() > 1

    def _loaded(self, state_dict: Mapping[str, Any], prefix: str) -> set[str]:
        """The names of the weights that come from elsewhere.

        To fine-tune, people update a module's own ``state_dict`` with those of a file that fit.
        """
        given = {
            k: (w, state_dict[prefix + k])
            for k, w in self.named_parameters()
            if prefix + k in state_dict
        }
        kept = {k for k, pair in given.items() if _share_memory(*pair)}
        return given.keys() - kept or set(given)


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


def _share_memory(weight: Tensor, other: Any) -> bool:
    is_set = isinstance(other, Tensor) and not (is_lazy(weight) or is_lazy(other))
    return is_set and weight.data_ptr() == other.data_ptr()


def _shown(value: Any) -> str:
    return value.rpartition(" #")[0] if isinstance(value, str) and " #" in value else repr(value)
