"""Denies this process and its children the calls that read another process. As a script: no_ptrace.py COMMAND..."""

import ctypes
import errno
import os
import struct
import sys

PTRACE, PROCESS_VM_READV = 101, 310  # on x86-64
LOAD_CALL, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
ALLOW, FAIL_WITH = 0x7FFF0000, 0x00050000
SET_NO_NEW_PRIVILEGES, SET_SECCOMP, FILTER_MODE = 38, 22, 2


def refuse_ptrace() -> None:
    rules = [
        (LOAD_CALL, 0, 0, 0),
        (JUMP_IF_EQUAL, 2, 0, PTRACE),
        (JUMP_IF_EQUAL, 1, 0, PROCESS_VM_READV),
        (RETURN, 0, 0, ALLOW),
        (RETURN, 0, 0, FAIL_WITH | errno.EACCES),  # on EPERM, py-spy would read /proc/PID/mem instead
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = struct.pack("HP", len(rules), ctypes.addressof(code))
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    if prctl(SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0) or prctl(SET_SECCOMP, FILTER_MODE, program, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot install the seccomp filter")


if __name__ == "__main__":
    refuse_ptrace()
    os.execvp(sys.argv[1], sys.argv[1:])
