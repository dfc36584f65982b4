"""NCCL and RCCL, which allocate device, pinned and shared memory outside the framework's allocator."""

from __future__ import annotations

import re

from gpuflow.explain import figures, fixes
from gpuflow.explain.model import Diagnosis
from gpuflow.explain.wording import Message, Wording, always

_DEVICE_FIXES = [
    fixes.CHECK_NEIGHBOURS,
    fixes.STRAY_CONTEXTS,
    "Leave NCCL room: lower the batch size, or call torch.cuda.empty_cache() before the first collective of each "
    "process group. NCCL cannot use what PyTorch has cached.",
    "Create process groups before the model. Passing device_id to init_process_group makes NCCL start at once.",
    "If the card has room, the host may have refused to pin memory, as under WSL: try NCCL_CUMEM_HOST_ENABLE=0.",
]
_SHARED_FIXES = [
    fixes.ENLARGE_SHM,
    "When no job is running, delete the /dev/shm/nccl-* files that crashed jobs left behind.",
    "NCCL_SHM_DISABLE=1 avoids shared memory, but can slow communication between the GPUs of a node.",
]
_HOST_FIXES = [
    "Check free RAM, and lower num_workers or any offloading to the CPU.",
    "Lift the limit on locked memory: `ulimit -l unlimited`, or `docker run --ulimit memlock=-1`.",
]


def _other_cuda_failure(message: Message) -> bool:
    """NCCL reports a failed allocation after any CUDA error, and names that error on the line before."""
    failures = re.findall(r"(?:cuda|hip)failure\d*(.{0,11})", message.before[-250:])
    return bool(failures) and failures[-1] != "outofmemory"


def _device(message: Message) -> Diagnosis:
    reason = (
        f"The driver refused {message.request} by NCCL, which keeps its buffers outside the "
        "framework's allocator. The message does not say what held the GPU's memory."
    )
    return Diagnosis("unknown", reason, list(_DEVICE_FIXES))


def _device_buffer(message: Message) -> Diagnosis | None:
    return None if _other_cuda_failure(message) else _device(message)


def _host_buffer(message: Message) -> Diagnosis | None:
    reason = f"The host refused {message.request} by NCCL. It is short of RAM, or of RAM it may pin."
    return None if _other_cuda_failure(message) else Diagnosis("host-ram", reason, list(_HOST_FIXES))


def _segment(message: Message) -> Diagnosis | None:
    reason = "NCCL could not create a segment in /dev/shm. It gives no reason, but usually /dev/shm is too small."
    return None if _other_cuda_failure(message) else Diagnosis("shared-memory", reason, list(_SHARED_FIXES))


_shared = always(
    "shared-memory", "Shared memory (/dev/shm), which NCCL uses between the GPUs of a node, ran out.", _SHARED_FIXES
)
_locked = always(
    "host-ram",
    "NCCL could not lock host memory for InfiniBand. That is usually the limit on locked memory, not a lack of RAM.",
    _HOST_FIXES[::-1],
)
_unhandled = always(
    "unknown",
    "A CUDA call inside NCCL failed, and this message does not say why. A full card may be the cause, "
    "but so may a driver mismatch or two ranks on one GPU.",
    ["Run again with NCCL_DEBUG=WARN, and explain that log: it names the CUDA error.", *_DEVICE_FIXES[:3]],
)

_DEVICE, _HOST, _SHARED = "NCCL out of device memory", "NCCL out of host memory", "Shared memory full"
_FULL = rb"(?:nospaceleft|cannotallocatememory)"

WORDINGS = (
    Wording(b"failedtocudacalloc", _DEVICE, _device_buffer, figures.nccl_numbers),
    Wording(b"failedtocudamalloc", _DEVICE, _device_buffer, figures.nccl_numbers),
    Wording(b"failedtocudahostalloc", _HOST, _host_buffer, figures.nccl_numbers),
    Wording(b"failedtomalloc", _HOST, _host_buffer, figures.nccl_numbers, lead=rb"ncclwarn|lasterror:"),
    Wording(b"cannotallocatememory", _HOST, _locked, lead=rb"calltoibv[a-z\d]+failed(?:witherror|:)"),
    # Older versions give no reason. With any other reason, the size of /dev/shm is not at fault.
    Wording(b"failedtoextend/dev/shm/nccl", _SHARED, _shared, then=rb"(?!.{0,40}bytes,error:(?!%b))" % _FULL),
    Wording(b"calltoposixfallocatefailed", _SHARED, _shared, then=rb":" + _FULL),
    Wording(b"creatingsharedmemorysegment", _SHARED, _shared, fragment=True, then=rb".{0,90}?\),error:" + _FULL),
    Wording(
        b"creatingsharedmemorysegment",
        "NCCL shared memory failed",
        _segment,
        severity="suspect",
        fragment=True,
        then=rb"(?:/dev/shm/)?nccl[^(]{0,70}\(size\d+\)(?!,error:)",
    ),
    Wording(b"failureoutofmemory", _DEVICE, _device, fragment=True, lead=rb"cuda|hip"),
    Wording(b"failure2outofmemory", _DEVICE, _device, fragment=True, lead=rb"cuda|hip"),
    Wording(
        b"cudaerror:calltocudafunctionfailed",
        "NCCL failed",
        _unhandled,
        severity="suspect",
        fragment=True,
        then=rb"(?!.{0,120}?(?:cuda|hip)failure)",
    ),
)
