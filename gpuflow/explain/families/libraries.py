"""Failures of cuBLAS, cuDNN, cuSOLVER, cuFFT and their kin, which a full card can cause without being named."""

from __future__ import annotations

from gpuflow.explain import fixes
from gpuflow.explain.families import tensorflow, xla
from gpuflow.explain.model import Diagnosis
from gpuflow.explain.wording import Message, Wording

_VERSIONS = "Check that LD_LIBRARY_PATH does not put other CUDA libraries before those that came with the framework."
_PYTORCH_FIXES = [
    "Try a much smaller batch. If that runs, it was memory: `gpuflow fit -- COMMAND` finds the size that fits.",
    "Run one batch on the CPU, or with CUDA_LAUNCH_BLOCKING=1, to uncover a bad label or embedding index.",
    _VERSIONS,
    fixes.CHECK_NEIGHBOURS,
]
_PREALLOCATING_FIXES = [
    "Leave the libraries room: set TF_FORCE_GPU_ALLOW_GROWTH=true for TensorFlow, "
    "or XLA_PYTHON_CLIENT_PREALLOCATE=false for JAX. Both take most of the card at their start.",
    fixes.CHECK_NEIGHBOURS,
    _VERSIONS,
]


def _library(message: Message) -> Diagnosis:
    reason = (
        "A CUDA library failed without saying why. The card may be full, because these libraries allocate memory of "
        "their own. An index out of range in an earlier kernel and mismatched library versions give the same error."
    )
    preallocates = xla.is_jax(message) or tensorflow.is_named(message)
    return Diagnosis("unknown", reason, list(_PREALLOCATING_FIXES if preallocates else _PYTORCH_FIXES))


def _suspect(phrase: bytes, title: str = "CUDA library failed", lead: bytes = b"") -> Wording:
    return Wording(phrase, title, _library, severity="suspect", lead=lead)


_CUDNN = "cuDNN failed"
# Other programs have a "status: not initialized" too.
_LIBRARY = rb"cudnn|(?:cu|hip)(?:blas(?:lt)?|solver|sparse|rand)|miopen"

WORDINGS = (
    _suspect(b"statusallocfailed", lead=_LIBRARY),
    _suspect(b"statusallocationfailed", lead=_LIBRARY),
    _suspect(b"statusnotinitialized", lead=_LIBRARY),
    _suspect(b"statusinternalerror", lead=_LIBRARY),
    _suspect(b"statusexecutionfailed", lead=_LIBRARY),
    _suspect(b"cufftallocfailed"),
    _suspect(b"cufftinternalerror"),
    _suspect(b"cublasruntimeerror:resourceallocationfailed"),
    _suspect(b"cublasruntimeerror:librarynotinitialized"),
    _suspect(b"launchfailed", lead=rb"blas[sx]?gem[mv](?:batched)?"),
    _suspect(b"unabletofindavalidcudnnalgorithm", _CUDNN),
    _suspect(b"unabletofindanenginetoexecute", _CUDNN),
    _suspect(b"failedtogetconvolutionalgorithm", _CUDNN),
    _suspect(b"dnnlibraryinitializationfailed", _CUDNN),
)
