"""The system calls that sandboxed code may not make, as a filter for the kernel."""

import errno
import platform
import struct

from trl_ext.errors import InputError

# Each machine's audit code, and its column in `REFUSED`.
MACHINES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}
REFUSED = {
    # RLIMIT_NPROC does not bind root, and each new process would have a memory limit of its own.
    "clone": (56, 220),
    "clone3": (435, 435),
    "fork": (57, None),
    "vfork": (58, None),
    # Memory that RLIMIT_AS does not count.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "io_uring_setup": (425, 425),
    "unshare": (272, 97),
    # What namespaces do not hide: the user's keys, the host of a virtual machine, and bubblewrap's own process.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "socket": (41, 198),
    "ptrace": (101, 117),
}
LOAD, IF_EQUAL, IF_AT_LEAST, RETURN = 0x20, 0x15, 0x35, 0x06
ALLOW, REFUSE = 0x7FFF0000, 0x00050000 | errno.EPERM
X32_CALLS = 0x40000000  # the same calls under other numbers


def compiled_filter() -> bytes:
    """Classic BPF. An instruction is an operation, how many to skip if true and if false, and an operand."""
    if platform.machine() not in MACHINES:
        raise InputError(f"The sandbox runs on {' and '.join(MACHINES)}, and this is {platform.machine()}.")
    audit_code, column = MACHINES[platform.machine()]
    refuse = (RETURN, 0, 0, REFUSE)
    program = [(LOAD, 0, 0, 4), (IF_EQUAL, 1, 0, audit_code), refuse]
    program += [(LOAD, 0, 0, 0), (IF_AT_LEAST, 0, 1, X32_CALLS), refuse]
    for numbers in REFUSED.values():
        if (number := numbers[column]) is not None:
            program += [(IF_EQUAL, 0, 1, number), refuse]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*program, (RETURN, 0, 0, ALLOW)])
