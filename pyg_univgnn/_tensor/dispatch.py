"""Which of torch's functions take a ``GraphTensor``, and what to tell the caller of any other.

A function is taken if it treats each row of ``values`` alone, for then it commutes with relabelling
the nodes. Functions are known by name, so ``torch.relu``, ``functional.relu``, ``Tensor.relu`` and
``Tensor.relu_`` are one case.
"""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from pyg_univgnn._batch.tracing import constant


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ENTRYWISE = _names("""
    abs absolute add addcdiv addcmul ceil clamp clamp_max clamp_min clip copysign div divide floor
    fmax fmin fmod frac hypot lerp maximum minimum mul multiply nan_to_num neg negative pow
    reciprocal remainder round rsqrt rsub sgn sign sqrt square sub subtract true_divide trunc
    acos acosh arccos arccosh arcsin arcsinh arctan arctan2 arctanh asin asinh atan atan2 atanh
    cos cosh deg2rad rad2deg sin sinc sinh tan tanh
    digamma entr erf erfc erfinv exp exp2 expit expm1 gammaln i0 lgamma log log10 log1p log2
    logaddexp logaddexp2 logit ndtr xlog1py xlogy
    celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid mish relu relu6
    rrelu selu sigmoid silu softplus softshrink softsign tanhshrink threshold _threshold
    ge gt le lt heaviside isfinite isinf isnan logical_and logical_not logical_or logical_xor where
    alpha_dropout dropout clone detach full_like ones_like rand_like randn_like zeros_like
    bfloat16 double float half
""")
"""Functions of single entries. Their operands broadcast as those of ``+`` do."""

ON_CHANNELS = _names("group_norm layer_norm linear prelu rms_norm")
"""Functions of the channels of each entry, whose other arguments are weights."""

JOINS = _names("cat concat concatenate")

ALONG_AN_AXIS = {
    **dict.fromkeys(_names("amax amin cumprod cumsum logsumexp mean prod std sum var"), 1),
    **dict.fromkeys(_names("glu log_softmax softmax softmin") | JOINS, 1),
    **dict.fromkeys(_names("chunk linalg_vector_norm norm normalize split"), 2),
}
"""Functions that take a ``dim``, which must be -1, and its place among their arguments."""

_ADVICE = (
    "sum over nodes with einsum, as in einsum('ij->i', t); normalise with graph_norm; pass any "
    "other function or module to t.apply; or read t.values, which has a row for each entry"
)


class NotATensor(AttributeError, TypeError):
    """Code took a ``GraphTensor`` for a tensor. For ``hasattr``, the attribute is missing."""


def check_call(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    """The name of the function, if this call of it treats each entry alone."""
    name = _name_of(function)
    if kwargs.get("out") is not None:
        raise TypeError(f"{name} got out=, which a GraphTensor does not take; use the result")
    if name in ALONG_AN_AXIS:
        place = ALONG_AN_AXIS[name]
        dim = args[place] if len(args) > place else kwargs.get("dim", -1 if name == "glu" else None)
        if dim not in (-1, (-1,), [-1]):
            raise TypeError(
                f"{name} got dim={dim}, but on a GraphTensor it runs only over the channels, with "
                f"dim=-1; {_ADVICE}"
            )
    elif name in ("layer_norm", "rms_norm"):
        if len(shape := args[1] if len(args) > 1 else kwargs["normalized_shape"]) != 1:
            raise TypeError(f"{name} got the shape {list(shape)}, expected [channels]; {_ADVICE}")
    elif name not in ENTRYWISE and name not in ON_CHANNELS:
        raise TypeError(f"{name} does not take a GraphTensor, as it may mix entries; {_ADVICE}")
    return name


def find_method(name: str) -> Callable[..., Any]:
    """The method of ``torch.Tensor`` that a ``GraphTensor`` has under this name."""
    if name.startswith("_") or not hasattr(Tensor, name):
        raise AttributeError(f"'GraphTensor' object has no attribute {name!r}")
    if _plain_name(name) not in ENTRYWISE and name not in ALONG_AN_AXIS:
        raise NotATensor(f"a GraphTensor has no {name!r}, which a tensor has; {_ADVICE}")
    return getattr(Tensor, name)


def channel_index(index: Any) -> Any:
    """What follows the dots in ``t[..., index]``."""
    if isinstance(index, tuple) and len(index) == 2 and index[0] is ...:
        channels = index[1]
        if isinstance(channels, Tensor):
            if channels.dim() < 2:
                return channels
        elif isinstance(channels, list | tuple | range):
            if all(map(_is_integer, channels)):
                return list(channels)
        elif isinstance(channels, slice | torch.SymInt) or _is_integer(channels):
            return channels
    raise TypeError(
        f"a GraphTensor got the index {index!r}, expected channels, as in t[..., :8], t[..., 0] or "
        f"t[..., [0, 2]]; read the entries at some nodes with t.at(index), and graphs with to_list"
    )


def where(condition: Tensor, input: Any, other: Any) -> Tensor:
    """``torch.where`` for the 0 and 1 that a comparison of ``GraphTensor``s gives."""
    return torch.where(condition != 0, input, other)


def where_method(input: Tensor, condition: Tensor, other: Any) -> Tensor:
    return where(condition, input, other)


def _is_integer(value: Any) -> bool:
    return not isinstance(value, bool) and isinstance(value, Integral)


@constant
def _name_of(function: Callable[..., Any]) -> str:
    return _plain_name(getattr(function, "__name__", "this function"))


def _plain_name(name: str) -> str:
    """The name without the marks of ``torch.special`` and of a function that works in place."""
    return name.removeprefix("special_").removesuffix("_")
