"""Has the kernel drop the changes that Landlock lets through: a file's mode, owner, times and attributes."""

from __future__ import annotations

import ctypes
import errno
import platform
import struct

from gpuflow.launch.guard import kernel

_ON_EVERY_MACHINE = (452, 463, 466, 469)  # fchmodat2, setxattrat, removexattrat and file_setattr
# For each machine: its id in a filter, the number of truncate, and those of chmod, chown, utime, xattr and their kin.
_MACHINES = {
    "x86_64": (0xC000003E, 76, (90, 91, 268, 92, 93, 94, 260, 132, 235, 261, 280, 188, 189, 190, 197, 198, 199)),
    "aarch64": (0xC00000B7, 45, (52, 53, 54, 55, 88, 5, 6, 7, 14, 15, 16)),
}
_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_CALL_FIELD, _MACHINE_FIELD = 0, 4
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000
_SET_SECCOMP, _FILTER = 22, 2


def knows_this_machine() -> bool:
    return platform.machine() in _MACHINES


def confine(refuse_truncate: bool) -> None:
    """A filter cannot see paths, and scripts copy modes in scratch space too. So the calls succeed, and do nothing."""
    machine, truncate, metadata = _MACHINES[platform.machine()]
    errors = dict.fromkeys((*metadata, *_ON_EVERY_MACHINE), 0) | ({truncate: errno.EACCES} if refuse_truncate else {})
    program = [
        (_LOAD, 0, 0, _MACHINE_FIELD),
        (_IF_EQUAL, 1, 0, machine),
        (_RETURN, 0, 0, _FAIL_WITH | errno.ENOSYS),  # a 32-bit program numbers its calls differently
        (_LOAD, 0, 0, _CALL_FIELD),
    ]
    for number, error in errors.items():
        program += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _FAIL_WITH | error)]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *instruction) for instruction in program))
    kernel.call("prctl", _SET_SECCOMP, _FILTER, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)
