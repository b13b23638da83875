"""How ``fused`` puts off row-wise steps, so that it can run several in one pass over the rows.

Inside ``fused``, such a step is added to a :class:`Pass`, and gives a :class:`Deferred` in place of
a tensor. The pass runs as soon as the values of any ``GraphTensor`` are read, so all other code
finds the tensors as they would be without ``fused``. A pass stores only those results to which
something still refers. The others never leave the processor's cache.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import disable_saved_tensors_hooks, saved_tensors_hooks

from pyg_univgnn._algebra.rowwise import program_of
from pyg_univgnn._batch.packing import Packing
from pyg_univgnn._batch.tracing import is_traced, uncompiled
from pyg_univgnn._kernels.pointwise import function_modes
from pyg_univgnn._ops.library import is_plain
from pyg_univgnn._ops.rowwise import Call, find_kernel, run_rowwise

Result = TypeVar("Result")

_is_compiling = torch.compiler.is_dynamo_compiling


class Deferred:
    """A matrix that a pass will compute. Once the pass has run, ``tensor`` holds it."""

    __slots__ = "__weakref__", "owner", "place", "shape", "tensor"
    dtype, device = torch.float32, torch.device("cpu")

    def __init__(self, owner: "Pass", place: int, shape: tuple[int, int]) -> None:
        self.owner: Pass | None = owner
        self.place, self.shape = place, shape
        self.tensor: Tensor | None = None


Rows = Tensor | Deferred


class Settings(NamedTuple):
    """The settings of torch that change what a step computes, or what autograd keeps of it."""

    grad: bool
    inference: bool
    autocast: bool
    function_modes: int
    transforms: bool
    saved_tensor_hooks: object


_SWITCHES = 3
"""So many of the first settings can be switched back for a moment."""


def _has_saved_tensor_hooks(_: bool) -> bool:
    """Whether any such hooks are set, as in a checkpoint. An older torch does not say which."""
    try:
        with disable_saved_tensors_hooks("they are set"):
            return False
    except RuntimeError:
        return True


_saved_tensor_hooks = getattr(
    torch._C._autograd, "_top_saved_tensors_default_hooks", _has_saved_tensor_hooks
)


def _settings() -> tuple[Any, ...]:
    """The fields of :class:`Settings`. Every step asks for them, so they are a plain tuple."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch._C._len_torch_function_stack(),
        torch._C._are_functorch_transforms_active(),
        _saved_tensor_hooks(False),
    )


def _stamp(tensor: Tensor) -> tuple[int, ...]:
    """Numbers of which one changes if the tensor is overwritten, frozen or gets other memory."""
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version, tensor.requires_grad


class Pass:
    """Steps on matrices with equally many rows, which will run together."""

    def __init__(self, scope: "Scope", kernel: ModuleType, num_rows: int) -> None:
        self.scope, self.kernel, self.num_rows = scope, kernel, num_rows
        self.packing: Packing | None = None
        self.steps: list[tuple[Any, ...]] = []  # The leading fields of each Step.
        self.arguments: list[Tensor] = []
        self.stamps: list[tuple[int, ...]] = []
        self.places: dict[int, int] = {}  # The step of each matrix of rows, by the tensor's id.
        self.results: list[weakref.ref[Deferred]] = []

    def add(
        self, operation: str, width: int, reads: tuple[int, ...], number: int = 0, eps: float = 0.0
    ) -> Deferred:
        """The result of a new step."""
        result = Deferred(self, len(self.steps), (self.num_rows, width))
        self.steps.append((operation, width, reads, number, eps))
        self.results.append(weakref.ref(result))
        return result

    def place_of(self, rows: Rows) -> int:
        """The step that holds this operand. A tensor becomes an argument."""
        if isinstance(rows, Deferred):
            if rows.tensor is None:
                return rows.place
            rows = rows.tensor
        if (place := self.places.get(id(rows))) is None:
            place = self.places[id(rows)] = self._add_argument("rows", rows, rows.shape[1], 0)
        return place

    def place_of_weights(self, weight: Tensor, bias: Tensor | None) -> tuple[int, ...]:
        """The steps that a ``matmul`` reads after its rows."""
        height, width = weight.shape
        place = self._add_argument("weight", weight, width, height)
        self.steps.append(("transpose", height, (place,), 0, 0.0, width))
        if bias is None:
            return (place + 1,)
        return place + 1, self._add_argument("weight", bias, height, 1)

    def _add_argument(self, kind: str, tensor: Tensor, width: int, height: int) -> int:
        self.steps.append((kind, width, (), len(self.arguments), 0.0, height))
        self.arguments.append(tensor)
        self.stamps.append(_stamp(tensor))
        return len(self.steps) - 1

    @uncompiled
    def run(self) -> None:
        """Compute the results that are still in use, under the settings in which they were made."""
        scope = self.scope
        with scope.lock:
            if scope.open_pass is self:
                scope.open_pass = None
            results = [result for ref in self.results if (result := ref()) is not None]
            if not results:
                return
            settings = _settings()
            if settings == scope.settings:
                tensors = self._compute(results)
            elif settings[_SWITCHES:] == scope.settings[_SWITCHES:]:
                tensors = self._compute_as_recorded(results)
            else:
                # A transform or a checkpoint cannot be switched off, but a new thread is in none.
                with ThreadPoolExecutor(1) as thread:
                    tensors = thread.submit(self._compute_as_recorded, results).result()
            for result, tensor in zip(results, tensors, strict=True):
                result.tensor, result.owner = tensor, None
            self.results = []

    def _compute_as_recorded(self, results: Sequence[Deferred]) -> Sequence[Tensor]:
        settings, hooks = self.scope.settings, self.scope.settings.saved_tensor_hooks
        with (
            torch.inference_mode(settings.inference),
            torch.set_grad_enabled(settings.grad),
            torch.autocast("cpu", enabled=False),
            saved_tensors_hooks(*hooks) if isinstance(hooks, tuple) else nullcontext(),
        ):
            return self._compute(results)

    def _compute(self, results: Sequence[Deferred]) -> Sequence[Tensor]:
        if list(map(_stamp, self.arguments)) != self.stamps:
            raise RuntimeError(
                "a weight or an input was changed in place inside fused, before the steps that "
                "read it had run; read .values of their result first, or change it outside fused"
            )
        places = tuple([result.place for result in results])
        program, numbers = program_of(tuple(self.steps), places)
        arguments = [self.arguments[number] for number in numbers]
        if not (self.scope.settings.grad and program.has_matmul):
            return run_rowwise(Call(self.kernel, program, self.packing), arguments)
        # Only the rows that autograd keeps anyway are handed on, so that none lives any longer.
        keys, copies = list(map(id, arguments)), self.scope.handed_on
        handed_on = tuple(
            number
            for number, tensor in enumerate(arguments if self.scope.is_open else ())
            if keys[number] in self.places and tensor.requires_grad and program.saved[number]
        )
        latest = [
            copies[key][2] if key in copies and copies[key][1] == _stamp(tensor) else tensor
            for key, tensor in zip(keys, arguments, strict=True)
        ]
        outputs = run_rowwise(Call(self.kernel, program, self.packing, handed_on), latest)
        for number, copy in zip(handed_on, outputs[len(results) :], strict=True):
            copies[keys[number]] = arguments[number], _stamp(arguments[number]), copy
        return outputs[: len(results)]


class Scope:
    """One call of ``fused``. It has at most one pass that has not run."""

    def __init__(self) -> None:
        self.settings = Settings(*_settings())
        self.open_pass: Pass | None = None
        self.is_open = True
        self.lock = threading.RLock()  # Another thread may read a deferred result.
        # Under a tensor's id: the tensor, its stamp, and the copy of it that a pass has handed on.
        self.handed_on: dict[int, tuple[Tensor, tuple[int, ...], Tensor]] = {}

    def pass_for(self, operands: Sequence[Rows], width: int) -> Pass | None:
        """The pass that can take a step on these matrices, whose result has ``width`` channels."""
        if _settings() != self.settings:
            return None
        current = self.open_pass
        for rows in operands:
            if isinstance(rows, Deferred):
                if rows.tensor is None and rows.owner is current:
                    continue
                rows = read(rows) if rows.tensor is None else rows.tensor
            if not (is_argument(rows) and rows.dim() == 2):
                return None
        num_rows, channels = operands[0].shape
        if self.open_pass is not None and self.open_pass.num_rows == num_rows:
            return self.open_pass
        # Matrices too narrow for the kernel's vectors may join a pass, but do not start one.
        if (kernel := find_kernel(read(operands[0]), max(channels, width))) is not None:
            self.open_pass = Pass(self, kernel, num_rows)
        return self.open_pass


class _Thread(threading.local):
    scope: Scope | None = None


_thread = _Thread()


def current_scope() -> Scope | None:
    """The call of ``fused`` that this thread is in, if steps may be deferred in it."""
    return None if _is_compiling() else _thread.scope


def is_argument(tensor: Any) -> bool:
    """Whether the kernel can read it."""
    is_float = isinstance(tensor, Tensor) and tensor.dtype is torch.float32 and tensor.is_cpu
    return is_float and is_plain(tensor) and tensor.numel() > 0


def read(rows: Rows) -> Tensor:
    """The tensor itself, once all the steps that this thread has put off have run.

    The caller may go on to change it in place, and one of those steps may read it.
    """
    if not _is_compiling() and (scope := _thread.scope) and (waiting := scope.open_pass):
        waiting.run()
    if not isinstance(rows, Deferred):
        return rows
    if (owner := rows.owner) is not None:  # It belongs to another thread, or outlived an error.
        owner.run()
    assert rows.tensor is not None
    return rows.tensor


def call_deferring(function: Callable[..., Result], args: Any, kwargs: Any) -> Result:
    """``function(*args, **kwargs)`` in a scope of its own, whose last pass runs at the end."""
    if is_traced():
        return function(*args, **kwargs)
    outer, scope = _thread.scope, Scope()
    if outer is not None and outer.open_pass is not None:
        outer.open_pass.run()
    is_watched = scope.settings.function_modes and function_modes()
    _thread.scope = None if is_watched or scope.settings.autocast else scope
    try:
        result = function(*args, **kwargs)
        scope.is_open = False
        if scope.open_pass is not None:
            scope.open_pass.run()
        return result
    finally:
        _thread.scope, scope.open_pass = outer, None
