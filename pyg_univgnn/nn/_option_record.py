"""Options as a tensor, in which they can be saved, cast and averaged along with the weights."""

import ast
import json
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from inspect import signature
from typing import Any
from zlib import crc32

import torch
from torch import Tensor
from torch.nn import Module

from pyg_univgnn._batch.tracing import has_values
from pyg_univgnn._kernels.pointwise import OnCopy

RECORD_BYTES = 256
"""Records have one shape, so that a filter of weights by their shapes keeps them."""

_IRRELEVANT = "inplace", "init", "dropout", "in_channels", "in_features"
"""Arguments that do not change what trained weights compute, or that those show by their shape."""


def encode(options: dict[str, Any], device: torch.device) -> Tensor:
    """Return a checksum and the options' JSON, with one hexadecimal digit in each entry.

    Rounding cannot change such small numbers. Every device has float32, and ``mean`` takes it.
    """
    text = json.dumps(options, separators=(",", ":"), sort_keys=True)
    record = (_checksum(text) + text).encode()
    digits = (record + b" " * (-len(record) % RECORD_BYTES)).hex()
    return torch.tensor([int(each, 16) for each in digits], dtype=torch.float32, device=device)


def decode(record: Tensor) -> dict[str, Any]:
    """Return the options that were encoded, or none if the tensor has no values to read."""
    if not has_values(record):
        return {}
    with suppress(ValueError, OverflowError):
        digits = "".join(f"{round(each):x}" for each in record.flatten().tolist())
        text = bytes.fromhex(digits).decode().rstrip()
        if text[:8] == _checksum(text[8:]):
            return json.loads(text[8:])
    raise RuntimeError(
        "an _extra_state among these weights, which holds options such as act, is unreadable. It "
        "may be an average of modules with different options. If you have changed every entry of "
        "a state_dict, as by adding noise, leave those under _extra_state as they were"
    )


def describe(value: Any) -> Any:
    """Return a plain value as it is, and a function or a list of modules as ``"code #checksum"``.

    The checksum stands for what it computes, so ``"relu"`` and ``torch.relu`` have the same one.
    """
    value = value.act if isinstance(value, OnCopy) else value
    if isinstance(value, list):
        return f"[{', '.join(map(_code, value))}] #{_checksum(str(list(map(_parts, value))))}"
    return (
        f"{_code(value)} #{_checksum(_samples(value) or _parts(value))}"
        if callable(value)
        else value
    )


def same(first: Any, other: Any) -> bool:
    """Return whether two results of :func:`describe` are of the same value."""
    return str(first).rpartition("#")[2] == str(other).rpartition("#")[2]


def shown(value: Any) -> str:
    """Return a result of :func:`describe` as it would be written in a call."""
    return value.rpartition(" #")[0] if isinstance(value, str) and " #" in value else repr(value)


def rebuild(description: str, resolve: Callable[..., Any]) -> Any:
    """Return what was described, or None unless a resolver gives it and it has no weights."""

    def build(code: Any) -> Any:
        if isinstance(code, ast.List):
            return list(map(build, code.elts))
        options = {each.arg: ast.literal_eval(each.value) for each in getattr(code, "keywords", [])}
        built = resolve(getattr(code, "func", code).id, **options)
        return None if isinstance(built, Module) and built.state_dict() else built

    with suppress(SyntaxError, AttributeError, TypeError, ValueError), torch.random.fork_rng([]):
        built = build(ast.parse(description, mode="eval").body)
        return built if same(describe(built), description) else None
    return None


def _code(function: Any) -> str:
    """Return a function's name, and for a module also the plain arguments that are not defaults."""
    if not isinstance(function, Module):
        return getattr(function, "__name__", type(function).__name__)
    arguments = [
        f"{name}={value!r}"
        for name, parameter in signature(type(function)).parameters.items()
        if isinstance(value := vars(function).get(name), str | int | float | list | tuple)
        and value != parameter.default
        and name not in _IRRELEVANT
        and not any(map(callable, value if isinstance(value, list | tuple) else ()))
    ]
    return f"{type(function).__name__}({', '.join(arguments)})"


def _parts(function: Any) -> str:
    """Return a text that tells a module by the modules and the weights inside it."""
    if not isinstance(function, Module):
        return _code(function)
    return " ".join([*map(_code, function.modules()), *dict(function.named_parameters())])


def _samples(function: Any) -> str:
    """Return a function's values at some points, or "" if they depend on weights or on chance."""
    if isinstance(function, Module):
        if function.state_dict() or next(function.children(), None) is not None:
            return ""
        function = copy(function).eval().forward  # This skips its hooks.
    with suppress(Exception), torch.random.fork_rng([]), torch.inference_mode(False):
        points = torch.linspace(-3.1, 3.3, 24, dtype=torch.float64, device="cpu").sinh().view(4, 6)
        values, again = function(points.clone()), function(points.clone())
        if values.allclose(again, equal_nan=True) and not values.requires_grad:
            return str([round(each, 6) + 0.0 for each in values.flatten().tolist()])  # Never -0.0.
    return ""


def _checksum(text: str) -> str:
    return f"{crc32(text.encode()):08x}"
