"""How much more memory the system lets this process take.

Several bounds may hold at once. The bytes left under one are its *room*, and a *gauge* is a
function that lists the bounds of one device with their rooms.
"""

import ctypes
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from time import monotonic

import psutil  # type: ignore[import-untyped]

from pyg_univgnn._algebra.cost import format_bytes

Rooms = Iterator[tuple[str, float]]
"""Each bound on memory in words, with its room."""
Gauge = Callable[[], Rooms]

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def host_rooms() -> Rooms:
    """Yield the host's bounds. The page cache counts as room, since the system gives it up."""
    with suppress(OSError, psutil.Error):  # A sandbox may hide /proc.
        process, system = psutil.Process(), psutil.virtual_memory()
        usage = process.memory_info()
        # macOS and Windows page other programs out, where Linux may kill one.
        free = system.available if psutil.LINUX else system.total - usage.rss
        yield f"the machine's {format_bytes(system.total)}", free
        if psutil.LINUX:
            for name, mapped in ("RLIMIT_AS", usage.vms), ("RLIMIT_DATA", usage.data):
                if (cap := process.rlimit(getattr(psutil, name))[0]) >= 0:
                    yield f"the {format_bytes(cap)} of {name}", cap - mapped
            for group, cap in _cgroup_caps(monotonic() // 10).items():
                stat = file.read_text() if (file := group / "memory.stat").exists() else ""
                kinds = "total_rss|total_shmem" if "total_rss" in stat else "anon|shmem"
                held = sum(map(int, re.findall(rf"(?m)^(?:{kinds}) (\d+)", stat))) or usage.rss
                yield f"the {format_bytes(cap)} of the cgroup {group}", cap - held


@lru_cache(maxsize=1)
def _cgroup_caps(moment: float) -> dict[Path, int]:
    """Return the caps of the process's cgroup and those above it, read once for each ``moment``."""
    caps = {}
    for is_v1, path in re.findall(r"(?m)^\d+:(.*\bmemory\b.*)?:/(.*)", MEMBERSHIP.read_text()):
        root, file = ("memory", "memory.limit_in_bytes") if is_v1 else ("", "memory.max")
        for group in (CGROUPS / root / folder for folder in (path, *Path(path).parents)):
            with suppress(OSError, ValueError):  # A container hides the group, or it has no cap.
                caps[group] = int((group / file).read_text())
    return {group: cap for group, cap in caps.items() if cap < psutil.virtual_memory().total}


class _Mallinfo(ctypes.Structure):
    _fields_ = (("heap", ctypes.c_size_t * 8), ("free", ctypes.c_size_t), ("top", ctypes.c_size_t))


def reusable_bytes() -> int | None:
    """Return what ``malloc`` keeps of freed blocks, or None without glibc 2.33 or later."""
    if not (psutil.LINUX and (ask := getattr(ctypes.CDLL(None), "mallinfo2", None))):
        return None
    ask.restype = _Mallinfo
    return answer.free if any((answer := ask()).heap) else None
