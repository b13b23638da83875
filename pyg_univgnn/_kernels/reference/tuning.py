"""Whether torch's operations are tuned for a CPU or for a device.

A CPU wants little work at a time and none wasted. A device wants few calls and no waits.
"""

as_device = False
"""Set by the backend ``"torch"``, with which a CPU makes the very calls that a device would."""


def for_cpu(device: str) -> bool:
    return device == "cpu" and not as_device
