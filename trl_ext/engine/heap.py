"""Give freed memory back to the system.

glibc's heap fragments under a layer's large, short-lived tensors, so that the process can grow with every layer.
"""

import ctypes
import platform

import psutil

# Released pages are slow to get back, so the process may grow this far past the most that it has needed.
SPARE_BYTES = 2**28

_trim = ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else None
_most_needed = 0


def release_freed_memory() -> None:
    global _most_needed
    if _trim and _resident() > _most_needed + SPARE_BYTES:
        _trim(0)
        _most_needed = max(_most_needed, _resident())


def _resident() -> int:
    return psutil.Process().memory_info().rss
