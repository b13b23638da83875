"""The epsilon of ``KroneckerGNN``'s norms, in the ``state_dict`` of each version."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from pyg_univgnn.nn.models.kronecker_block import EPS

UNSAVED_EPS = 1e-5
"""That of version 0.3, which did not save it."""

_EPS_KEY = "_extra_state"


class SavedEps(Module):
    """Weights fit one epsilon, so it is saved with them. A buffer would be rounded by casts."""

    _eps = UNSAVED_EPS  # For a model that version 0.3 pickled whole.
    _version = 2  # Torch saves it with the weights. It was 1 up to version 0.4.

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self._eps, dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self._eps = float(state)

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
        key = prefix + _EPS_KEY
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
        if key in missing_keys and has_blocks:  # Otherwise strict=False would be bad advice.
            missing_keys[missing_keys.index(key)] = _MissingEps(key)


class _MissingEps(str):
    """The key, explained in torch's error. Only torch knows whether a missing key is an error."""

    def __format__(self, spec: str) -> str:
        return (
            f"{self!s} (the epsilon of KroneckerGNN's norms, which is not a parameter. Pass "
            f"strict=False to keep this model's, or {_how_to_add(str(self))})"
        )


def _how_to_add(key: str) -> str:
    return f"add {key!r}: {EPS} to the weights, or {UNSAVED_EPS} if version 0.3 trained them"
