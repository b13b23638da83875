"""Ids between the host and a device. Only :func:`download` makes the host wait."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyg_univgnn._batch.tracing import integers, is_traced

Ids = NDArray[np.int64]
"""Always on the host, where a call of NumPy also takes a fraction of the time of torch's."""

HOST = torch.device("cpu")


def download(tensor: Tensor) -> Ids:
    """A copy."""
    return host_ids(tensor.cpu()).copy() if tensor.numel() else np.empty(tensor.shape, np.int64)


def host_ids(tensor: Tensor) -> Ids:
    """Those of a tensor on the host, in its own memory if possible."""
    if is_traced():  # Under torch.func, a tensor has no memory to show.
        return np.array(integers(tensor.flatten()), np.int64).reshape(tensor.shape)
    return tensor.numpy().astype(np.int64, copy=False)


def upload(ids: Ids | Sequence[int], device: torch.device) -> Tensor:
    """A copy. From pinned memory, CUDA makes it in its turn while the host goes on."""
    if is_traced():
        return torch.tensor(ids, dtype=torch.long, device=device)
    pins = device.type == "cuda"
    staged = torch.empty(np.shape(ids), dtype=torch.long, device=HOST, pin_memory=pins)
    staged.numpy()[...] = ids
    return staged if device.type == "cpu" else staged.to(device, non_blocking=pins)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """For ids on the host that never change."""
    if device.type == "cpu" or is_traced():
        return tensor.to(device)
    return upload(tensor.numpy(), device)
