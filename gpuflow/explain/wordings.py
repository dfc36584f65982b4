"""The known messages: the phrase that marks each, where its figures are, and what it means.

Phrases are squashed like the text they are looked for in, so that no wrapping of lines can hide them.
"""

from __future__ import annotations

from collections.abc import Callable

from msgspec import Struct

from gpuflow.explain import figures, fixes
from gpuflow.explain.causes import because, diagnose
from gpuflow.explain.model import Diagnosis, Numbers, Severity
from gpuflow.units import GIB, size

Reader = Callable[[str], Numbers]
Judge = Callable[[Numbers, str], Diagnosis]
HUGE_TENSOR = 4 * GIB


class Wording(Struct, frozen=True):
    phrase: bytes
    title: str
    judge: Judge
    read: Reader = figures.no_numbers
    severity: Severity = "fatal"
    # Also occurs within or right after the messages listed before it, and then is no error of its own.
    fragment: bool = False


def _allocator(numbers: Numbers, message: str) -> Diagnosis:
    if "morethan1eb" in message:
        return because("single-huge-allocation", "The request is for more than an exabyte: a shape is wrong.")
    return diagnose(numbers)


def _retry(numbers: Numbers, message: str) -> Diagnosis:
    diagnosis = diagnose(numbers)
    diagnosis.reason += " The allocator frees its cache and tries again after this warning."
    return diagnosis


def _mps(numbers: Numbers, message: str) -> Diagnosis:
    if numbers.requested and numbers.allowed and numbers.requested > numbers.allowed:
        reason = f"One request for {size(numbers.requested)} is more than the {size(numbers.allowed)} that MPS allows."
        return because("single-huge-allocation", reason)
    reason = "The job reached the limit that MPS sets on this Mac's memory."
    if numbers.allocated is not None and numbers.allowed is not None:
        other = figures.size_at(message, "otherallocations:@")
        reason += f" Of {size(numbers.allowed)}, tensors take {size(numbers.allocated)} and Metal {size(other)}."
    return Diagnosis("capacity", reason, list(fixes.MPS))


def _tensorflow(numbers: Numbers, message: str) -> Diagnosis:
    tensor = "a tensor" if numbers.requested is None else f"a tensor of {size(numbers.requested)}"
    if "device:cpu:" in message[:250]:
        return Diagnosis("host-ram", f"Host RAM had no room for {tensor}.", list(fixes.TENSORFLOW_HOST))
    if (numbers.requested or 0) >= HUGE_TENSOR:
        reason = f"TensorFlow asked for {tensor}, and an operation needs several such at once."
        return Diagnosis("single-huge-allocation", reason, list(fixes.TENSORFLOW_HUGE))
    return Diagnosis("capacity", f"TensorFlow's share of the GPU had no room for {tensor}.", list(fixes.TENSORFLOW))


def _xla(numbers: Numbers, message: str) -> Diagnosis:
    # XLA asks for all of a program's temporaries at once, so a large request is not a sign of one large array.
    needed = "" if numbers.requested is None else f" of {size(numbers.requested)}"
    return Diagnosis("capacity", f"XLA's share of the device had no room for a request{needed}.", list(fixes.JAX))


def _host(numbers: Numbers, message: str) -> Diagnosis:
    request = "an allocation" if numbers.requested is None else f"a request for {size(numbers.requested)}"
    diagnosis = because("host-ram", f"The host refused {request}. This is the machine's RAM, not the GPU's.")
    if (numbers.requested or 0) >= HUGE_TENSOR:
        diagnosis.fixes.insert(0, fixes.fixes_for("single-huge-allocation")[0])
    return diagnosis


def _always(cause: str, reason: str, advice: list[str] | None = None) -> Judge:
    """For messages whose meaning does not depend on figures."""
    return lambda numbers, message: Diagnosis(cause, reason, list(advice or fixes.fixes_for(cause)))


_driver = _always(
    "unknown",
    "The driver refused memory outside PyTorch's allocator, and gives no figures. The card may have been full "
    "before the job started, or the host may be short of memory to pin.",
    [fixes.CHECK_NEIGHBOURS, fixes.RECORD, fixes.CHECK_HOST, "If it comes from pinning, try pin_memory=False."],
)
_library = _always(
    "unknown",
    "A CUDA library could not start or find workspace. A full card causes this, but so do an index out of range "
    "in an earlier kernel and mismatched library versions.",
    [
        "Try a much smaller batch. If that runs, it was memory: `gpuflow fit -- COMMAND` finds the size that fits.",
        "Run one batch on the CPU, or with CUDA_LAUNCH_BLOCKING=1, to uncover a bad label or embedding index.",
        "Check that LD_LIBRARY_PATH does not put another cuDNN or cuBLAS before the one that came with torch.",
        fixes.CHECK_NEIGHBOURS,
    ],
)
_shared = _always("shared-memory", "Shared memory (/dev/shm), which carries batches from the workers, ran out.")
_killed = _always(
    "host-ram", "A process was killed outright. That is usually the kernel or the scheduler enforcing a limit on RAM."
)
_paging = _always("host-ram", "Windows ran out of RAM and page file. Each worker commits memory for the CUDA DLLs.")
_worker_died = _always(
    "unknown",
    "A worker died, and this message shows no sign of a memory shortage.",
    [
        "Run with num_workers=0, so that the real error shows in the main process.",
        "Look in `dmesg` or the scheduler's log for an out-of-memory kill, and at `df -h /dev/shm`.",
    ],
)
_pin_thread = _always(
    "unknown",
    "This only passes on an error from the thread that pins batches.",
    ["Explain the whole traceback: its last line has the real error.", "Try pin_memory=False to rule out pinning."],
)
_copy = _always(
    "capacity",
    "The GPU had no room for an input that TensorFlow was copying to it, often a whole array given to fit().",
    fixes.TENSORFLOW_COPY,
)
_rejected = _always(
    "memory-fraction-limit", "PyTorch refused the request because it would pass this process's memory fraction."
)
_buffer = _always("single-huge-allocation", "One tensor is larger than the largest buffer that Metal can make.")

_DEVICE, _HOST, _SHARED = "Device out of memory", "Host out of memory", "Shared memory full"
_KILLED, _DRIVER, _DIED = "Process killed", "Driver out of memory", "DataLoader worker died"

WORDINGS = (
    Wording(b"outofmemory.triedtoallocate", _DEVICE, _allocator, figures.allocator_numbers),
    Wording(b"allocationwaspreemptivelyrejected", _DEVICE, _rejected, figures.allocator_numbers),
    Wording(b"wouldexceedallowedmemory", _DEVICE, _allocator, figures.async_allocator_numbers),
    Wording(b"failedwithoomondevice", "Allocation retried", _retry, figures.retry_numbers, "warning"),
    Wording(b"mpsbackendoutofmemory", "MPS out of memory", _mps, figures.mps_numbers),
    Wording(b"error:invalidbuffersize:", "MPS buffer too large", _buffer, figures.request_only),
    Wording(b"runtimeerror(2):outofmemory", _DRIVER, _driver),
    Wording(b"cudaerror:outofmemory", _DRIVER, _driver),
    Wording(b"hiperror:outofmemory", _DRIVER, _driver),
    Wording(b"drivererror:outofmemory", _DRIVER, _driver),
    Wording(b"statusallocfailed", "CUDA library failed", _library, severity="suspect"),
    Wording(b"statusnotinitialized", "CUDA library failed", _library, severity="suspect"),
    Wording(b"cudnnstatusinternalerror", "cuDNN failed", _library, severity="suspect"),
    Wording(b"unabletofindavalidcudnnalgorithm", "cuDNN failed", _library, severity="suspect"),
    Wording(b"unabletofindanenginetoexecute", "cuDNN failed", _library, severity="suspect"),
    Wording(b"memory:youtriedtoallocate", _HOST, _host, figures.request_only),
    Wording(b"memoryerror:unabletoallocate", _HOST, _host, figures.request_only),
    Wording(b"std::badalloc", _HOST, _host),
    Wording(b"winerror1455", "Page file full", _paging),
    Wording(b"errorcode:1455", "Page file full", _paging),
    Wording(b"killedbysignal:killed", "DataLoader worker killed", _killed),
    Wording(b"outofmemory:killedprocess", _KILLED, _killed),
    Wording(b"oomkillevent", _KILLED, _killed),
    Wording(b"reason:oomkilled", _KILLED, _killed),
    Wording(b"killedbysignal:buserror", _SHARED, _shared),
    Wording(b"unexpectedbuserror", _SHARED, _shared),
    Wording(b"unabletowritetofile/torch", _SHARED, _shared),
    Wording(b"unabletoallocatesharedmemory", _SHARED, _shared),
    Wording(b"dsttensorisnotinitialized", "TensorFlow out of memory", _copy),
    Wording(b"oomwhenallocatingtensor", "TensorFlow out of memory", _tensorflow, figures.tensor_numbers),
    Wording(b"outofmemorywhiletryingtoallocate", "XLA out of memory", _xla, figures.request_only),
    Wording(b"exhausted:failedtoallocaterequest", "XLA out of memory", _xla, figures.request_only),
    Wording(b"exhausted:errorallocatingdevicebuffer", "XLA out of memory", _xla, figures.request_only),
    Wording(b"exhaustederror:failedtoallocatememory", "TensorFlow out of memory", _tensorflow),
    Wording(b"ranoutofmemorytryingto", "TensorFlow allocator full", _tensorflow, figures.request_only, "warning"),
    Wording(b"errorinpinmemorythread", "Pin-memory thread failed", _pin_thread, severity="wrapper"),
    Wording(b")exitedunexpectedly", _DIED, _worker_died, severity="wrapper"),
    Wording(b"iskilledbysignal", _DIED, _worker_died, severity="wrapper", fragment=True),
    Wording(b"hasatotalcapac", _DEVICE, _allocator, figures.allocator_numbers, fragment=True),
    Wording(b"totalcapacity;", _DEVICE, _allocator, figures.allocator_numbers, fragment=True),
    Wording(b"error:allocationondevice", _DEVICE, _allocator, fragment=True),
    Wording(b"cudaoutofmemory", _DEVICE, _allocator, fragment=True),
    Wording(b"hipoutofmemory", _DEVICE, _allocator, fragment=True),
    Wording(b"xpuoutofmemory", _DEVICE, _allocator, fragment=True),
    Wording(b"outofsharedmemory", _SHARED, _shared, fragment=True),
    Wording(b"pagingfileistoosmall", "Page file full", _paging, fragment=True),
    Wording(b"cannotallocatememory", _HOST, _host, fragment=True),
    Wording(b"memoryerror", _HOST, _host, severity="suspect", fragment=True),
)

# Every phrase contains one of these. Text that has none is skipped without being cleaned, which makes large logs fast.
CLUES = (
    b"ofmemory",
    b"alloc",
    b"totalcapac",
    b"wouldexceed",
    b"failedwithoom",
    b"killed",
    b"oomkill",
    b"memoryerror",
    b"sharedmemory",
    b"unexpected",
    b"unableto",
    b"notinitialized",
    b"cudnnstatus",
    b"buffersize",
    b"pinmemorythread",
    b"pagingfile",
    b"winerror",
    b"errorcode",
)
