"""Worker processes and what they hand batches over with: shared memory, mappings and file descriptors."""

from __future__ import annotations

import re

from gpuflow.explain import figures
from gpuflow.explain.causes import because
from gpuflow.explain.model import Diagnosis
from gpuflow.explain.wording import Message, Wording, always
from gpuflow.units import MIB, size

# A mapping takes no RAM until it is used, so one below this size is hardly refused for being large.
_SMALL_MAPPING = 64 * MIB
_FILE_MAPPING_FIXES = [
    "Give the job more RAM or swap: the kernel refuses a private mapping that is larger than both together.",
    "Check `ulimit -v`, which some clusters set, and whether vm.overcommit_memory is 2. Both count mapped files.",
    "For a checkpoint, save it in smaller shards, and load them one at a time.",
]


def _mapping(message: Message) -> Diagnosis:
    requested = message.numbers.requested
    shared = re.match(r"unabletommap\d+bytesfromfile(?:/torch\d|filenamenotspecified|:)", message.text)
    if shared and requested is not None and requested < _SMALL_MAPPING:
        return because(
            "mapping-limit",
            f"The kernel refused to map a shared tensor of only {size(requested)}. The process has probably reached "
            "its limit on mappings, since each tensor from a worker takes one for as long as it is kept.",
        )
    amount = "" if requested is None else f"{size(requested)} of "
    reason = (
        f"The kernel refused to map {amount}{'shared memory' if shared else 'a file'}. "
        "This is the host's RAM or a limit on the process's address space, not the GPU's memory."
    )
    diagnosis = because("host-ram", reason)
    diagnosis.fixes = [_FILE_MAPPING_FIXES[1], *diagnosis.fixes] if shared else list(_FILE_MAPPING_FIXES)
    return diagnosis


def _open_files(message: Message) -> Diagnosis:
    if message.text.startswith("toomanyopenfilesinsystem"):
        diagnosis = because("file-descriptors", "The whole machine reached its limit on open files.")
        diagnosis.fixes[0] = "Raise fs.file-max with sysctl, or find the process that holds most files with lsof."
        return diagnosis
    return because(
        "file-descriptors",
        "A process reached its limit on open files, which is not a lack of memory. "
        "Each tensor that a DataLoader worker sends holds one open for as long as it is kept.",
    )


_no_descriptor = always(
    "file-descriptors",
    "A tensor could not be passed between processes. That usually means that a process reached its limit on open "
    "files: each shared tensor holds one for as long as it is kept.",
)
_shared = always("shared-memory", "Shared memory (/dev/shm), which carries batches from the workers, ran out.")
_bus_error = always(
    "shared-memory",
    "A process died of a bus error. It may have written to shared memory while /dev/shm was full, which is the usual "
    "cause in training. A mapped file that was cut short gives the same.",
)
# Python makes its locks and shared arrays in /dev/shm, so the traceback shows which file system was full.
_IN_SHARED_MEMORY = re.compile(r"semlock|shmopen|sharedmemory|/dev/shm|newshared|sharefdcpu|sharefilenamecpu")


def _no_space(message: Message) -> Diagnosis | None:
    is_shared = _IN_SHARED_MEMORY.search(message.before[-200:]) or re.match(
        r"nospaceleftondevice:/dev/shm", message.text
    )
    return _shared(message) if is_shared else None


_worker_died = always(
    "unknown",
    "A worker died, and this message shows no sign of a memory shortage.",
    [
        "Run with num_workers=0, so that the real error shows in the main process.",
        "Look in `dmesg` or the scheduler's log for an out-of-memory kill, and at `df -h /dev/shm`.",
    ],
)
_pin_thread = always(
    "unknown",
    "This only passes on an error from the thread that pins batches.",
    ["Explain the whole traceback: its last line has the real error.", "Try pin_memory=False to rule out pinning."],
)

_SHARED, _DIED, _FILES = "Shared memory full", "DataLoader worker died", "Too many open files"
_BUS = "Bus error"
_MAPPING, _OPEN = "Memory mapping refused", b"unabletoopensharedmemoryobject"
_MODE = rb".{0,80}?inread(?:write|only)mode"

WORDINGS = (
    Wording(b"killedbysignal:buserror", _SHARED, _shared),
    Wording(b"unexpectedbuserror", _SHARED, _shared),
    Wording(b"unabletowritetofile/torch", _SHARED, _shared),
    Wording(b"unabletoallocatesharedmemory", _SHARED, _shared),
    Wording(b"unabletoresizefile", _SHARED, _shared, then=rb"(?:/torch\d|filenamenot).{0,70}?:nospaceleft"),
    Wording(_OPEN, _SHARED, _shared, then=_MODE + rb":nospaceleft"),
    # Older versions give no reason. A missing object or a lack of permission is another matter.
    Wording(_OPEN, _FILES, _no_descriptor, severity="suspect", then=_MODE + rb"(?!:)"),
    Wording(b"received0itemsofancdata", _FILES, _no_descriptor),
    Wording(b"toomanyopenfiles", _FILES, _open_files),
    Wording(b"unabletommap", _MAPPING, _mapping, figures.request_only, then=rb"\d+bytes.{0,500}?:cannotallocatememory"),
    Wording(b"unabletommapmemory:youtried", _MAPPING, _mapping, figures.old_mapping_numbers),
    Wording(b"errorinpinmemorythread", "Pin-memory thread failed", _pin_thread, severity="wrapper"),
    Wording(b")exitedunexpectedly", _DIED, _worker_died, severity="wrapper"),
    Wording(b"iskilledbysignal", _DIED, _worker_died, severity="wrapper", fragment=True),
    Wording(b"outofsharedmemory", _SHARED, _shared, fragment=True),
    Wording(b"nospaceleftondevice", _SHARED, _no_space, fragment=True),
    Wording(b"sigbus", _BUS, _bus_error, severity="suspect", fragment=True, lead=rb"signal7?\(?|signals\."),
    Wording(b"buserror", _BUS, _bus_error, severity="suspect", fragment=True, then=rb"\(coredumped\)"),
    Wording(b"buserror", _BUS, _bus_error, severity="suspect", fragment=True, lead=rb"signal7\(|pythonerror:"),
)
