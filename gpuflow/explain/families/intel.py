"""Intel GPUs: torch's XPU allocator, Intel's extension, and the codes of the runtimes beneath them."""

from __future__ import annotations

from gpuflow.explain import figures
from gpuflow.explain.causes import diagnose
from gpuflow.explain.model import Diagnosis, Numbers
from gpuflow.explain.wording import Message, Wording, always
from gpuflow.units import GIB, size

_LARGEST_BLOCK = 4 * GIB
_FOR_CUDA = {
    "nvidia-smi": "xpu-smi",
    "CUDA_VISIBLE_DEVICES": "ZE_AFFINITY_MASK",
    "PYTORCH_CUDA_ALLOC_CONF": "PYTORCH_ALLOC_CONF",
    "PyTorch 2.1 or later, Linux": "if your PyTorch supports it on XPU",
}
_SMALLER = "Lower the batch size or the input size, and use torch.autocast with bfloat16."
_NEIGHBOURS = "Look in xpu-smi, or in Task Manager on Windows, for other programs that hold the GPU's memory."
_INTEGRATED = "An integrated GPU shares the host's RAM, so close other programs and lower num_workers."
_DRIVER = "If a tiny batch fails too, update Intel's GPU driver, and use the oneAPI runtime that came with torch."
_BLOCK_FIXES = [
    "Keep each tensor below 4 GiB: lower the batch size, tile the input, or compute attention in slices.",
    "Try UR_L0_ENABLE_RELAXED_ALLOCATION_LIMITS=1, which lifts the limit where the GPU and its driver allow that.",
]


def allocator(numbers: Numbers) -> Diagnosis:
    """The rules of the CUDA allocator hold here too, but the tools differ and one block has a limit of its own."""
    diagnosis = diagnose(numbers)
    has_room = diagnosis.cause == "unknown" and numbers.total and numbers.reserved is not None
    if has_room and (numbers.requested or 0) >= _LARGEST_BLOCK:
        reason = (
            f"One request for {size(numbers.requested)} failed although the card seems to have room. "
            "It probably met the limit on one block, which is 4 GiB on many Intel GPUs."
        )
        return Diagnosis("single-huge-allocation", reason, list(_BLOCK_FIXES))
    for cuda, xpu in _FOR_CUDA.items():
        diagnosis.fixes = [fix.replace(cuda, xpu) for fix in diagnosis.fixes]
    return diagnosis


def _block(message: Message) -> Diagnosis:
    reason = f"This GPU cannot make one block of more than 4 GiB, so it refused {message.request}."
    return Diagnosis("single-huge-allocation", reason, list(_BLOCK_FIXES))


_device = always(
    "unknown",
    "Intel's driver ran out of device memory. It gives no figures, so the message does not say what held the memory.",
    [_SMALLER, _NEIGHBOURS, "Print torch.xpu.memory_allocated() at each step, to see whether it grows.", _INTEGRATED],
)
_resources = always(
    "unknown",
    "Intel's driver ran out of resources. That may be device memory, but a faulty kernel gives the same code.",
    [f"{_SMALLER} If that runs, it was memory.", _NEIGHBOURS, _BLOCK_FIXES[0], _DRIVER],
)
_host = always(
    "host-ram",
    "Intel's driver reports that it ran out of host memory. The same code may also come from a full GPU or from "
    "a mismatched driver.",
    ["Check free RAM, and try num_workers=0 and pin_memory=False.", _SMALLER, _INTEGRATED, _DRIVER],
)

_TITLE = "Intel GPU out of memory"
# Unified Runtime and Level Zero, the older plug-in interface, and OpenCL as SYCL reports it.
_RUNTIME = rb"(?:ur|ze)resulterror|pierror|\d\((?:pi|cl)"
# Older runtimes print the code twice.
_ONCE = rb"(?!\)\d+\((?:pi|cl))"

WORDINGS = (
    Wording(b"cannotallocatememoryblockwithsize", "Intel GPU block too large", _block, figures.allocator_numbers),
    Wording(b"allocationisoutofdevicememory", _TITLE, _device),
    Wording(b"outofdevicememory", _TITLE, _device, lead=_RUNTIME, then=_ONCE),
    Wording(b"memobjectallocationfailure", _TITLE, _device, lead=_RUNTIME, then=_ONCE),
    Wording(b"outofresources", "Intel GPU out of resources", _resources, severity="suspect", lead=_RUNTIME, then=_ONCE),
    Wording(b"outofhostmemory", "Intel driver out of memory", _host, severity="suspect", lead=_RUNTIME, then=_ONCE),
)
