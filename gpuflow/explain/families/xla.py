"""XLA on GPUs, TPUs and CPUs, under JAX, torch_xla or TensorFlow."""

from __future__ import annotations

import re

from gpuflow.explain import figures
from gpuflow.explain.causes import HUGE_FOR_ANY_CARD
from gpuflow.explain.families import tensorflow
from gpuflow.explain.model import Diagnosis
from gpuflow.explain.wording import Judge, Message, Wording
from gpuflow.units import size

_JAX_FIXES = [
    "Lower the batch size, or recompute activations with jax.checkpoint.",
    "Pass donate_argnums to jax.jit, so that new parameters reuse the old ones' buffers.",
]
_JAX_ON_GPU = (
    "JAX takes 75% of the GPU at its start. Raise XLA_PYTHON_CLIENT_MEM_FRACTION if it has the GPU to itself, "
    "or set XLA_PYTHON_CLIENT_PREALLOCATE=false if it shares it."
)
_TORCH_XLA_FIXES = [
    "Lower the batch size, or recompute activations with torch_xla.utils.checkpoint.",
    "End every step with torch_xla.sync() or xm.mark_step(), in evaluation too, or steps pile up in one program.",
]
_TPU_FIXES = [
    "Use bfloat16, and shard the parameters and the optimizer state across the chips.",
    "A TPU pads an array's last two dimensions to multiples of 8 and 128. If the log lists the largest allocations, "
    "look for one that is much larger than its unpadded size.",
]
_HUGE_FIXES = [
    "Pass the data in batches, not all at once. With JAX, jax.lax.map(f, xs, batch_size=N) can replace a jax.vmap.",
    "Print the shapes of the inputs, and look for a broadcast such as (N, 1) with (N,) that makes N x N values.",
]
_KERNEL_FIXES = [
    "Lower the block sizes of the Pallas or attention kernel that the message names.",
    "If it is XLA's own kernel, shorten the sequence or split the operation, and try a newer libtpu.",
    "For a scoped vmem limit, raise it: LIBTPU_INIT_ARGS=--xla_tpu_scoped_vmem_limit_kib=N.",
]
_FRAGMENTATION_FIXES = [
    "Delete large arrays as soon as they are done with, and create the long-lived ones first.",
    "Pad inputs to a few fixed shapes, so that freed blocks fit the next request.",
]
_HOST_FIXES = [
    "Lower the batch size or pass the data in batches, or give the job more host memory.",
    "If the job should run on an accelerator, check that the framework sees one, as with jax.devices().",
]


def is_jax(message: Message) -> bool:
    return re.search("jax|xlaruntimeerror", message.before[-400:]) is not None


def _advice(message: Message, on_tpu: bool) -> list[str]:
    jax = is_jax(message)
    if not jax and re.search("torchxla|badstatusoraccess|exceptionindevice|nodexrt", message.before + message.text):
        return _TORCH_XLA_FIXES + (_TPU_FIXES if on_tpu else [])
    # JAX's older messages carry the paths of TensorFlow's sources.
    if not jax and tensorflow.is_named(message) and "orgtensorflow" not in message.before:
        return tensorflow.FIXES[:1] + (_TPU_FIXES if on_tpu else tensorflow.FIXES[1:])
    return _JAX_FIXES + (_TPU_FIXES if on_tpu else [_JAX_ON_GPU])


def _allocator(on_tpu: bool) -> Judge:
    def judge(message: Message) -> Diagnosis:
        numbers, advice = message.numbers, _advice(message, on_tpu)
        # XLA asks for all of a program's temporaries at once, so only a request beyond the device counts as huge.
        if numbers.requested and numbers.requested >= (numbers.total or HUGE_FOR_ANY_CARD):
            device = f"this device ({size(numbers.total)})" if numbers.total else "most devices"
            reason = f"One request for {size(numbers.requested)} is too large for {device}."
            return Diagnosis("single-huge-allocation", reason, _HUGE_FIXES + advice[:1])
        if numbers.requested and numbers.free and numbers.free > numbers.requested:
            reason = f"{size(numbers.free)} is free, but not in one piece of the {size(numbers.requested)} needed."
            return Diagnosis("fragmentation", reason, _FRAGMENTATION_FIXES + advice)
        return Diagnosis("capacity", f"XLA's share of the device had no room for {message.request}.", advice)

    return judge


def _program(message: Message) -> Diagnosis:
    needed = figures.size_at(message.text[:200], "used%of", r"temporaries\(%\)")
    total = message.numbers.total
    amounts = f" It needs {size(needed)} of {size(total)}." if needed and total else ""
    if space := re.match("ranoutofmemoryinmemoryspace([vsc]mem|sflag)", message.text):
        reason = f"One kernel does not fit in {space[1]}, a small memory on the TPU's core that is apart from HBM."
        return Diagnosis("capacity", reason + amounts, list(_KERNEL_FIXES))
    if message.text.startswith("ranoutofmemoryinmemoryspacehost"):
        return Diagnosis("host-ram", f"The program offloads more than the host can hold.{amounts}", _HOST_FIXES[:1])
    reason = f"The compiled program does not fit in the TPU's memory (HBM).{amounts}"
    return Diagnosis("capacity", reason, _advice(message, on_tpu=True))


def _kernel(message: Message) -> Diagnosis:
    return Diagnosis("capacity", "One kernel's buffer does not fit in the TPU core's own memory.", list(_KERNEL_FIXES))


def _host(message: Message) -> Diagnosis:
    reason = f"The host refused {message.request} by XLA's CPU back end. This is the machine's RAM."
    keras = tensorflow.is_named(message) and not is_jax(message)
    return Diagnosis("host-ram", reason, list(tensorflow.HOST_FIXES if keras else _HOST_FIXES))


_gpu, _tpu = _allocator(on_tpu=False), _allocator(on_tpu=True)
_XLA, _TPU = "XLA out of memory", "TPU out of memory"
# RESOURCE_EXHAUSTED alone says nothing: gRPC and cloud services use it for quotas.
_EXHAUSTED = rb"exhausted(?:error)?:"
_REFUSED = rb"\d.{0,50}?thatwasnotpossible"
_ON_CORE = rb".{0,160}?space[vs]mem"

WORDINGS = (
    Wording(b"outofmemorywhiletryingtoallocate", _XLA, _gpu, figures.request_only),
    Wording(b"failedtoallocaterequestfor", _XLA, _gpu, figures.xla_request, then=rb"\d"),
    Wording(b"outofmemoryallocating", "Host out of memory", _host, figures.request_only, then=rb"\d+bytes\."),
    Wording(b"ranoutofmemoryinmemoryspace", _TPU, _program, figures.tpu_program_numbers),
    Wording(b"ranoutofmemoryonhbm", _TPU, _program, figures.tpu_program_numbers),
    Wording(b"attemptingtoallocate", _TPU, _tpu, figures.tpu_request_numbers, then=_REFUSED),
    Wording(b"attemptingtoreserve", _TPU, _tpu, figures.tpu_request_numbers, then=_REFUSED),
    Wording(b"allocation(size", _TPU, _kernel, figures.tpu_buffer_numbers, then=rb"\d+\)wouldexceedmemory" + _ON_CORE),
    Wording(b"allocation(size", _TPU, _tpu, figures.tpu_buffer_numbers, fragment=True, then=rb"\d+\)wouldexceedmemory"),
    Wording(b"errorallocatingdevicebuffer", _XLA, _tpu, fragment=True, lead=_EXHAUSTED),
    Wording(b"exhausted:outofmemory", _XLA, _gpu, fragment=True),
    Wording(b"exhaustederror:outofmemory", _XLA, _gpu, fragment=True),
)
