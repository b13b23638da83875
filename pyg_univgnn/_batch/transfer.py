"""Move ids between the host and a device. Only :func:`download` makes the host wait."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyg_univgnn._batch.tracing import is_traced

Ids = NDArray[np.int64]
"""Ids on the host, where a call of NumPy takes a fraction of the time of a call of torch."""

HOST = torch.device("cpu")


def download(tensor: Tensor) -> Ids:
    """Return a copy on the host of the ids in a tensor on any device."""
    return host_ids(tensor.cpu()).copy() if tensor.numel() else np.empty(tensor.shape, np.int64)


def host_ids(tensor: Tensor) -> Ids:
    """Return the ids of a tensor that is on the host, in the tensor's own memory if possible."""
    if not is_traced():
        return tensor.numpy().astype(np.int64, copy=False)
    try:
        ids = tensor.flatten().tolist()
    except RuntimeError:  # Under torch.func, the oldest torch has no tolist.
        ids = list(map(int, tensor.flatten()))
    return np.array(ids, np.int64).reshape(tensor.shape)


def upload(ids: Ids | Sequence[int], device: torch.device) -> Tensor:
    """Return a copy on ``device``. It goes through pinned memory, so that CUDA need not wait."""
    if is_traced():
        return torch.tensor(ids, dtype=torch.long, device=device)
    is_cuda = device.type == "cuda"
    staged = torch.empty(np.shape(ids), dtype=torch.long, device=HOST, pin_memory=is_cuda)
    staged.numpy()[...] = ids
    return staged if device.type == "cpu" else staged.to(device, non_blocking=is_cuda)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the host's ids on ``device``. They must never change, as a CPU shares them."""
    if device.type == "cpu" or is_traced():
        return tensor.to(device)
    return upload(tensor.numpy(), device)
