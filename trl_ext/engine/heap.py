"""Give freed memory back to the system."""

import ctypes
import platform

# Above this, glibc cannot reuse the holes that one layer's tensors leave for the next, and the process grows with each.
LARGE_PACK = 4096

_trim = ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else None


def release_freed_memory(pack_tokens: int) -> None:
    if _trim and pack_tokens > LARGE_PACK:
        _trim(0)
