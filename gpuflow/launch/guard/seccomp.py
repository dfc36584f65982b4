"""Builds the kernel's filters on system calls."""

from __future__ import annotations

import ctypes
import errno
import platform
import struct
from collections.abc import Iterable
from typing import NamedTuple

from gpuflow.launch.guard import kernel

# For each machine: its id in a filter, and the numbers of its calls.
_MACHINES = {
    "x86_64": (0xC000003E, """
        open 2 connect 42 sendto 44 sendmsg 46 kill 62 truncate 76 rename 82 mkdir 83 rmdir 84 creat 85 link 86
        unlink 87 symlink 88 chmod 90 fchmod 91 chown 92 fchown 93 lchown 94 rt_sigqueueinfo 129 utime 132
        setxattr 188 lsetxattr 189 fsetxattr 190 removexattr 197 lremovexattr 198 fremovexattr 199 tkill 200 tgkill 234
        utimes 235 openat 257 mkdirat 258 fchownat 260 futimesat 261 unlinkat 263 renameat 264 linkat 265 symlinkat 266
        fchmodat 268 utimensat 280 rt_tgsigqueueinfo 297 sendmmsg 307 renameat2 316 seccomp 317
    """),
    "aarch64": (0xC00000B7, """
        setxattr 5 lsetxattr 6 fsetxattr 7 removexattr 14 lremovexattr 15 fremovexattr 16 mkdirat 34 unlinkat 35
        symlinkat 36 linkat 37 renameat 38 truncate 45 fchmod 52 fchmodat 53 fchownat 54 fchown 55 openat 56
        utimensat 88 kill 129 tkill 130 tgkill 131 rt_sigqueueinfo 138 connect 203 sendto 206 sendmsg 211
        rt_tgsigqueueinfo 240 sendmmsg 269 renameat2 276 seccomp 277
    """),
}  # fmt: skip
_ON_EVERY_MACHINE = """
    pidfd_send_signal 424 io_uring_setup 425 openat2 437 fchmodat2 452 setxattrat 463 removexattrat 466 file_setattr 469
"""
_METADATA = """
    chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat utime utimes futimesat utimensat setxattr lsetxattr
    fsetxattr setxattrat removexattr lremovexattr fremovexattr removexattrat file_setattr
"""
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_CALL_FIELD, _MACHINE_FIELD, _ARGUMENTS_FIELD = 0, 4, 16
_ALLOW, FAIL_WITH, ASK = 0x7FFF0000, 0x00050000, 0x7FC00000
_SET_FILTER = 1
_KEEP_SPECULATION, _NEW_LISTENER = 1 << 2, 1 << 3  # without the first, older kernels slow a filtered process down
_WAIT_THROUGH_SIGNALS = 1 << 5  # or a call that is never interrupted alone could be, while it waits for its answer


class Rule(NamedTuple):
    call: str
    action: int
    argument: int | None = None  # with one, the rule holds only if that has any of these bits
    bits: int = 0xFFFFFFFF


def knows_this_machine() -> bool:
    return platform.machine() in _MACHINES


def numbers() -> dict[str, int]:
    words = (_MACHINES[platform.machine()][1] + _ON_EVERY_MACHINE).split()
    return dict(zip(words[::2], map(int, words[1::2])))


def drop_metadata_changes(refuse_truncate: bool) -> None:
    """Landlock lets them through. Scripts copy modes in scratch space too, so the calls succeed, and do nothing."""
    rules = [Rule(call, FAIL_WITH) for call in _METADATA.split()]
    install(rules + [Rule("truncate", FAIL_WITH | errno.EACCES)] * refuse_truncate)


def install(rules: Iterable[Rule], with_listener: bool = False) -> int:
    """For the calling thread and all that it starts. Returns the descriptor on which the kernel asks, if wanted."""
    known = numbers()
    program = [
        (_LOAD, 0, 0, _MACHINE_FIELD),
        (_IF_EQUAL, 1, 0, _MACHINES[platform.machine()][0]),
        (_RETURN, 0, 0, FAIL_WITH | errno.ENOSYS),  # a 32-bit program numbers its calls differently
        (_LOAD, 0, 0, _CALL_FIELD),
    ]
    for rule in (rule for rule in rules if rule.call in known):
        outcome = [(_RETURN, 0, 0, rule.action)]
        if rule.argument is not None:
            test = [(_LOAD, 0, 0, _ARGUMENTS_FIELD + 8 * rule.argument), (_IF_ANY_BIT, 0, 1, rule.bits)]
            outcome = [*test, *outcome, (_RETURN, 0, 0, _ALLOW)]
        program += [(_IF_EQUAL, 0, len(outcome), known[rule.call]), *outcome]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *instruction) for instruction in program))
    kernel.forgo_new_privileges()
    listening = _NEW_LISTENER | _WAIT_THROUGH_SIGNALS * (kernel.version() >= (5, 19))
    flags = _KEEP_SPECULATION | listening * with_listener
    return kernel.call(
        "syscall", known["seccomp"], _SET_FILTER, flags, struct.pack("HP", len(program), ctypes.addressof(code))
    )
