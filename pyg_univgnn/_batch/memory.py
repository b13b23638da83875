"""How much more memory a device has for this process."""

from functools import cache, partial, wraps
from typing import Any

import torch

from pyg_univgnn._algebra.cost import format_bytes
from pyg_univgnn._algebra.host import Gauge, Rooms, host_rooms


@cache
def gauge_of(device: torch.device | str) -> Gauge:
    """Return the gauge that ``check_cost`` reads: the host's, if torch cannot tell the device's."""
    module = getattr(torch, (device := torch.device(device)).type, None)
    can_tell = hasattr(module, "mem_get_info") or hasattr(module, "recommended_max_memory")
    return partial(_device_rooms, module, device) if can_tell else _cpu_rooms


@wraps(host_rooms)
def _cpu_rooms() -> Rooms:
    # Each of torch's threads maps a stack and a heap as it starts, which must precede the reading.
    if any("RLIMIT" in source for source, _ in host_rooms()):
        torch.ones(torch.get_num_threads(), 2**16, dtype=torch.uint8, device="cpu").amax(1)
    return host_rooms()


def _device_rooms(module: Any, device: torch.device) -> Rooms:
    """Yield each bound and the bytes left under it. Blocks that torch keeps for reuse are free."""
    if device.type == "mps":
        total = module.recommended_max_memory()
        yield f"the {format_bytes(total)} of {device}", total - module.current_allocated_memory()
        return
    index = module.current_device() if device.index is None else device.index
    (free, total), held = module.mem_get_info(index), module.memory_allocated(index)
    yield f"the {format_bytes(total)} of {device}", free + module.memory_reserved(index) - held
    if hasattr(module, "get_per_process_memory_fraction"):
        cap = total * module.get_per_process_memory_fraction(index)
        yield f"the {format_bytes(cap)} of set_per_process_memory_fraction on {device}", cap - held
