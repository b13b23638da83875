"""One file for each run, named after all that decides its result."""

import argparse
import sys
from collections.abc import Iterable
from hashlib import sha256
from typing import Any

import torch
from torch_geometric.data import Batch, Data
from tqdm import tqdm

from pyg_univgnn import __version__

_READERS = {
    "order": ("kronecker", "local"),
    "frequency": ("kronecker", "local"),
    "state_order": ("kronecker",),
    "hops": ("local", "wrapped-conv", "kronecker-conv"),
}
"""The options that only some models read."""

_PLACES = "device", "out", "root", "file", "splits"
"""The graphs themselves are hashed, wherever they were read from."""


class Checkpoint:
    def __init__(self, kind: str, graphs: Iterable[Data], args: argparse.Namespace) -> None:
        ignored = "models", *_PLACES, *(name for name in _READERS if kind not in _READERS[name])
        settings = sorted(each for each in vars(args).items() if each[0] not in ignored)
        digest = sha256(repr((__version__, settings)).encode())
        for _, value in sorted(Batch.from_data_list(list(graphs))):
            digest.update(torch.as_tensor(value).numpy().tobytes())
        self.path = args.out / f"{kind}-{digest.hexdigest()[:16]}.pt"

    def load(self) -> dict[str, Any]:
        """Empty before the first save."""
        if not self.path.exists():
            return {}
        tqdm.write(f"Resuming from {self.path}", sys.stderr)
        return torch.load(self.path, map_location="cpu", weights_only=True)

    def save(self, state: dict[str, Any]) -> None:
        """An interruption leaves the old file or the new one, never a part of it."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(state, self.path.with_suffix(".tmp"))
        self.path.with_suffix(".tmp").replace(self.path)
