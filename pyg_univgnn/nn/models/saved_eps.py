"""The epsilon of ``KroneckerGNN``'s norms, in the ``state_dict`` of each version."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from pyg_univgnn.nn._option_record import decode
from pyg_univgnn.nn._saved_options import KEY, SavedOptions
from pyg_univgnn.nn.layers.kronecker_block import EPS

UNSAVED_EPS = 1e-5
"""That of version 0.3, which did not save it."""


class SavedEps(SavedOptions):
    """Weights fit one epsilon, so it is saved with them. A buffer would be rounded by casts."""

    _eps = UNSAVED_EPS  # For a model that version 0.3 pickled whole.
    _version = 2  # Torch saves it with the weights. It was 1 up to version 0.4.

    def set_extra_state(self, state: Tensor | float) -> None:
        """Up to version 0.9, the state was the epsilon alone."""
        if isinstance(state, Tensor) and state.numel() > 1:
            self._eps = decode(state).get("eps", self._eps)
            super().set_extra_state(state)
        else:
            self._eps = float(state)

    def _option(self, name: str) -> Any:
        return self._eps if name == "eps" else super()._option(name)

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        metadata: Mapping[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        errors: list[str],
    ) -> None:
        key = prefix + KEY
        has_blocks = any(name.startswith(f"{prefix}blocks.") for name in state_dict)
        # A dict that was built by hand has no version.
        if key not in state_dict and has_blocks and metadata.get("version") == 1:
            body = (name for name, _ in self.named_parameters() if not name.startswith("lin_out."))
            if all(prefix + name in state_dict for name in body):
                state_dict = {key: UNSAVED_EPS, **state_dict}
            else:
                errors.append(
                    f"This is part of a state_dict of version 0.3 or 0.4, and does not say which "
                    f"epsilon KroneckerGNN's norms had; {_how_to_add(key)}"
                )
        reports = missing_keys, unexpected_keys, errors
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, *reports)
        if key not in state_dict and self._saves_record():
            # With no blocks either, strict=False would be bad advice.
            missing_keys.append(_MissingEps(key) if has_blocks else key)


class _MissingEps(str):
    """The key, explained in torch's error. Only torch knows whether a missing key is an error."""

    def __format__(self, spec: str) -> str:
        return (
            f"{self!s} (the epsilon of KroneckerGNN's norms, which is not a parameter. Pass "
            f"strict=False to keep this model's, or {_how_to_add(str(self))})"
        )


def _how_to_add(key: str) -> str:
    return f"add {key!r}: {EPS} to the weights, or {UNSAVED_EPS} if version 0.3 trained them"
