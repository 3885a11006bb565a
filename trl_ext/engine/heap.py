"""Give freed memory back to the system."""

import ctypes
import platform

# With more tokens in a pack than this, glibc's heap fragments, and the process grows with every layer.
LARGE_PACK = 4096

_trim = ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else None


def release_freed_memory(pack_tokens: int) -> None:
    if _trim and pack_tokens > LARGE_PACK:
        _trim(0)
