"""The root of all our modules: it saves their options with their weights, and follows those.

Some options, such as ``act``, change what weights compute but neither their names nor their shapes.
Torch would load such weights without a word, so each module puts a *record* of its options into its
``state_dict``. An option that was left at its default then follows the record, and one that the
caller *stated* must agree with it.
"""

from collections.abc import Callable, Iterable, Mapping, Set
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from pyg_univgnn import _migrate
from pyg_univgnn._batch.tracing import traceable
from pyg_univgnn.nn._activation import resolve_name
from pyg_univgnn.nn._option_record import decode, describe, encode, rebuild, same, shown
from pyg_univgnn.nn._refusals import refuse_script
from pyg_univgnn.nn._weights import move_bare_weights, reset_descendants

KEY = "_extra_state"
"""Torch's name for the result of ``get_extra_state``."""

_DEFAULTS = dict.fromkeys(["node_channels", "norm", "pace", "product", "readout", "walk_length"])
_DEFAULTS |= {"max_degree": "auto"}
"""The values that only ask for an option's default, and so do not state it."""


class Part(Module):
    """A module that saves the options which its class lists. Those inside it save their own."""

    _options: tuple[str, ...] = ()
    """The options that hold whichever of the module's weights are loaded."""

    _whole_options: tuple[str, ...] = ()
    """Those that hold only if all its weights are loaded, so that a new head is free to differ."""

    _unstated: Mapping[str, Any] = {}
    """The values of the options that may follow. If one has another value, it was set by hand."""

    _stated: Set[str] | None = None
    """The names of the options that the constructor was given, where they are known."""

    _ruled_out: Mapping[str, str] = {}
    """For some options, a value that the model around this part cannot run."""

    _wraps_conv = False
    """Whether a script had ``self.conv`` in this module's place, and may load weights for that."""

    __prepare_scriptable__ = refuse_script

    def __init_subclass__(cls, **options: Any) -> None:
        """Have our own classes note which options are stated, and mark ``forward`` for tracers."""
        super().__init_subclass__(**options)
        for name, wrap in ("__init__", _noting_defaults), ("forward", traceable):
            if _is_ours(cls) and name in vars(cls):
                setattr(cls, name, wrap(vars(cls)[name]))

    def reset_parameters(self) -> None:
        """Draw all the weights again."""
        reset_descendants(self)

    def get_extra_state(self) -> Tensor:
        """Return the record of the options, as a tensor on the device of the weights."""
        device = next(self.parameters(), torch.empty(0)).device
        return encode(self._saved_options(), device)

    def set_extra_state(self, state: Tensor) -> None:
        """Follow the options from :meth:`get_extra_state`, or raise an error that names one."""
        if not _migrate.take_extra_state(self, state):
            self._follow(decode(state), self._options)

    def _option(self, name: str) -> Any:
        """Return one option as a plain value."""
        return describe(getattr(self, name))

    def _adopt(self, name: str, value: Any) -> bool:
        """Change an option to a plain value, and return whether that was possible."""
        if name == "act":
            if (value := rebuild(value, resolve_name)) is None:
                return False
            del self.act  # Torch would not put a function in the place of a module.
        setattr(self, name, value.train(self.training) if isinstance(value, Module) else value)
        return True

    def _saved_options(self) -> dict[str, Any]:
        return {name: self._option(name) for name in (*self._options, *self._whole_options)}

    def _follow(self, saved: Mapping[str, Any], names: Iterable[str], may: bool = True) -> None:
        """Adopt the saved values of these options, where that ``may`` be done, or refuse them."""
        present = {name: self._option(name) for name in names if name in saved}
        differing = [name for name, value in present.items() if not same(value, saved[name])]
        defaults = self._unstated if may else {}
        stated = [name for name in differing if not same(present[name], defaults.get(name, ...))]
        for name in stated or differing:
            is_ruled_out = self._ruled_out.get(name, ...) == saved[name]
            if stated or is_ruled_out or not self._adopt(name, saved[name]):
                theirs, ours = shown(saved[name]), shown(present[name])
                to_drop = f"the keys that end in {KEY}"
                raise RuntimeError(
                    f"these weights were saved with {name}={theirs}, but this "
                    f"{type(self).__name__} has {'another ' if ours == theirs else ''}{name}="
                    f"{ours}, and would compute something else. Build it with the arguments that "
                    f"trained them. To differ on purpose, drop "
                    f"{to_drop if name in self._options else 'the weights of the head'}, and pass "
                    f"strict=False"
                )
            self._unstated = {**self._unstated, name: self._option(name)}

    def __setattr__(self, name: str, value: Any) -> None:
        # functional_call sets each entry of a state_dict, and only for the length of one call.
        if name == KEY and self._is_record(value):
            self._follow(decode(value), self._saved_options(), may=False)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _migrate.upgrade_module(self)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        _migrate.upgrade_weights(self, state_dict, prefix)
        if self._wraps_conv:
            move_bare_weights(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)
        key, missing_keys = prefix + KEY, args[2]
        if key in missing_keys and self._saves_record():
            missing_keys.remove(key)  # A dict of the parameters alone is complete.
        has_record = self._whole_options and self._is_record(state_dict.get(key))
        if has_record and self._loads_all(state_dict, prefix):
            self._follow(decode(state_dict[key]), self._whole_options)

    def _saves_record(self) -> bool:
        """Return false for a user's subclass that saves a state of its own instead."""
        return type(self).get_extra_state is Part.get_extra_state

    def _is_record(self, state: Any) -> bool:
        return self._saves_record() and isinstance(state, Tensor) and state.dim() > 0

    def _loads_all(self, state_dict: Mapping[str, Any], prefix: str) -> bool:
        """Return whether every weight is in the dict, and all come from one source.

        To fine-tune, people update a module's own ``state_dict`` with the weights of a file that
        fit. The others are then still the module's own memory.
        """
        weights = [(w, state_dict.get(prefix + name)) for name, w in self.named_parameters()]
        is_complete = all(loaded is not None for _, loaded in weights)
        return is_complete and len({share_memory(*pair) for pair in weights}) <= 1


def own_class(module: Module) -> type:
    """Return the module's class, or for a user's subclass the one of ours that it extends."""
    return next(filter(_is_ours, type(module).__mro__))


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("pyg_univgnn.")


def _noting_defaults(constructor: Callable[..., None]) -> Callable[..., None]:
    """Return an ``__init__`` after which the options that its caller left out can follow."""

    @wraps(constructor)
    def construct(self: Part, *args: Any, **options: Any) -> None:
        constructor(self, *args, **options)
        if vars(own_class(self)).get("__init__") is not construct:
            return  # This is a base class, and the module is not complete yet.
        stated = {k for k, v in options.items() if k not in _DEFAULTS or v != _DEFAULTS[k]}
        stated |= {"level", "in_order", "out_order"}  # These say what a call takes and returns.
        self._stated = stated
        for part in self.modules():
            if isinstance(part, Part):
                part._unstated = {k: v for k, v in part._saved_options().items() if k not in stated}

    return construct


def share_memory(weight: Tensor, other: Any) -> bool:
    is_set = isinstance(other, Tensor) and not (is_lazy(weight) or is_lazy(other))
    return is_set and weight.data_ptr() == other.data_ptr()
