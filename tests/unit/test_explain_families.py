"""Each library's messages get the right cause, size and fixes, wrapped or not, and ordinary logs get none."""

import io
import logging
import textwrap

import pytest

from gpuflow.errors import GpuflowError
from gpuflow.explain import explain_text, fixes_for, search
from gpuflow.explain.blocks import BLOCK_SIZE
from gpuflow.units import GIB, MIB

HUGE, SHARED, HOST, FILES = "single-huge-allocation", "shared-memory", "host-ram", "file-descriptors"
NATIVE = "RuntimeError: Native API failed. Native API returns: "
XPU = "XPU out of memory. Tried to allocate {} GiB. GPU 0 has a total capacity of 16.00 GiB. Of the allocated memory {} GiB is allocated by PyTorch, and {} GiB is reserved by PyTorch but unallocated."  # noqa: E501
JAX = "jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: "
TPU = f"{JAX}XLA:TPU compile permanent error. Ran out of memory in memory space "
REFUSED = "That was not possible. There are "
NCCL = "gpu7:411:520 [2] include/alloc.h:90 NCCL WARN "
SEGMENT = f"{NCCL}Error while creating shared memory segment /dev/shm/nccl-aB3xYz (size 4096)"
TF = "ResourceExhaustedError: "
ON = "/job:localhost/replica:0/task:0/device:"
NODE = TF + "{{function_node __wrapped__Mul_device_" + ON + "%s:0}} "
TENSOR = "OOM when allocating tensor with shape[64,1024,16] and type float on " + ON
GRAPH = TF + "Graph execution error:\n\nDetected at node model/dense/MatMul defined at (most recent call last):\n\n"
HINT = "\n\t [[{{node Call}}]]\nHint: If you want to see a list of allocated tensors when OOM happens, add report"
TORCHRUN = (
    "E0301 10:15:42.118000 77 torch/distributed/elastic/multiprocessing/api.py:869] failed (exitcode: {}) local_rank: 1"
)
MMAP = "RuntimeError: unable to mmap {} bytes from file <{}>: Cannot allocate memory (12)"
OPEN = "RuntimeError: unable to open shared memory object </torch_71_82_3> in read-write mode"

# The message, its cause, the size that it asked for, and a word of its fixes.
CERTAIN = [
    (NATIVE + "-997 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)", "unknown", None, "xpu-smi"),
    ("level_zero backend failed with error: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)", "unknown", None, "xpu-smi"),
    ("L0 error: ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY", "unknown", None, "xpu-smi"),
    (NATIVE + "-4 (PI_ERROR_MEM_OBJECT_ALLOCATION_FAILURE)", "unknown", None, "xpu-smi"),
    ("RuntimeError: Allocation is out of device memory on current platform.", "unknown", None, "xpu-smi"),
    (XPU.format(1, 15, 0), "capacity", GIB, "batch"),
    (XPU.format(1, 2, 0), "unknown", GIB, "xpu-smi"),
    (XPU.format(1, 11, 4.5), "fragmentation", GIB, "PYTORCH_ALLOC_CONF"),
    (XPU.format(5, 2, 0).partition(" Of the")[0], "unknown", 5 * GIB, "xpu-smi"),
    (XPU.format(5, 2, 0), HUGE, 5 * GIB, "4 GiB"),
    (
        "Current platform can NOT allocate memory block with size larger than 4GB! Tried to allocate 6.00 GiB "
        "(GPU  0; 16.00 GiB total capacity; 1.00 GiB already allocated; 1.00 GiB reserved in total by PyTorch)",
        HUGE,
        6 * GIB,
        "4 GiB",
    ),
    (JAX + "Failed to allocate request for 1.00GiB (1073741000B) on device ordinal 0", "capacity", 1073741000, "jax"),
    (JAX + "Failed to allocate request for 90.00GiB (96636764160B) on device ordinal 1", HUGE, 90 * GIB, "batches"),
    (JAX + f"Out of memory while trying to allocate {300 * GIB} bytes.", HUGE, 300 * GIB, "batches"),
    (JAX + "Out of memory allocating 8192 bytes.", HOST, 8192, "jax.devices"),
    (JAX + "Out of memory", "capacity", None, "jax"),
    (JAX + "Failed to load in-memory CUBIN: CUDA_ERROR_OUT_OF_MEMORY: out of memory", "unknown", None, "PREALLOCATE"),
    (TPU + "hbm. Used 20.50G of 15.75G hbm. Exceeded hbm capacity by 4.75G.", "capacity", None, "pads"),
    (TPU + "vmem. Used 20.00M of 16.00M vmem. Exceeded vmem capacity by 4.00M.", "capacity", None, "block sizes"),
    (
        JAX + f"Error allocating device buffer: Attempting to allocate 2.00G. {REFUSED}512.00M free.; (0x0x0_HBM0)",
        "capacity",
        2 * GIB,
        "shard",
    ),
    (JAX + f"Attempting to allocate 64.00M. {REFUSED}1.00G free. Due to", "fragmentation", 64 * MIB, "fixed shapes"),
    (
        f"Bad StatusOr access: RESOURCE_EXHAUSTED: Attempting to reserve 3.00G at the bottom of memory. {REFUSED}"
        "1.00G free, 0B reserved, and 1.00G reservable.",
        "capacity",
        3 * GIB,
        "mark_step",
    ),
    (JAX + "Allocation (size=4096) would exceed memory (size=2048) :: [space=hbm]", HUGE, 4096, "batches"),
    (NCCL + "Cuda failure 2 'out of memory'", "unknown", None, "empty_cache"),
    (f"{NCCL}Cuda failure 'out of memory'\n\n{NCCL}Failed to CUDA calloc 2097152 bytes", "unknown", 2 * MIB, "NCCL"),
    ("Last error:\nFailed to CUDA calloc async 608 bytes", "unknown", 608, "NCCL"),
    (
        "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure 2 'out of memory'",
        "unknown",
        None,
        "NCCL",
    ),
    (NCCL + "Failed to CUDA host alloc 4096 bytes", HOST, 4096, "memlock"),
    (NCCL + "Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory", HOST, None, "memlock"),
    (f"{NCCL}Error: failed to extend /dev/shm/nccl-aB3xYz to 4100 bytes\n\n{SEGMENT}", SHARED, None, "NCCL_SHM"),
    (SEGMENT + ", error: No space left on device (28)", SHARED, None, "--shm-size"),
    (NCCL + "Call to posix_fallocate failed : No space left on device", SHARED, None, "--shm-size"),
    (NODE % "GPU" + TENSOR + "GPU:0 by allocator GPU_0_bfc [Op:Mul] name: ", "capacity", 4 * MIB, "model.fit"),
    (NODE % "CPU" + TENSOR + "CPU:0 by allocator mklcpu [Op:Mul] name: ", HOST, 4 * MIB, "tf.data"),
    (NODE % "GPU" + TENSOR + "CPU:0 by allocator gpu_host_bfc", HOST, 4 * MIB, "tf.data"),
    (NODE % "GPU" + "failed to allocate memory [Op:Mul] name: ", "capacity", None, "model.fit"),
    (NODE % "CPU" + "failed to allocate memory [Op:Mul] name: ", HOST, None, "tf.data"),
    (TF + "failed to allocate memory [Op:AddV2]", "capacity", None, "model.fit"),
    (
        f"{TF}Exception encountered when calling Dense.call().\n\n\x1b[1m{TENSOR}GPU:0 by allocator GPU_0_bfc\x1b[0m",
        "capacity",
        4 * MIB,
        "model.fit",
    ),
    (TF + "OOM when allocating tensor of shape [1024,256] and type float [Op:Fill]", "capacity", MIB, "model.fit"),
    (GRAPH + "failed to allocate memory" + HINT, "capacity", None, "model.fit"),
    (GRAPH + "Out of memory while trying to allocate 4096 bytes." + HINT, "capacity", 4096, "model.fit"),
    (GRAPH + "Out of memory allocating 4096 bytes." + HINT, HOST, 4096, "tf.data"),
    ("srun: error: gpu7: tasks 0-3: Out Of Memory", HOST, None, "--mem"),
    ("ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.", HOST, None, "num_cpus"),
    ("3 Workers (tasks / actors) killed due to memory pressure (OOM), 0 Workers crashed", HOST, None, "num_cpus"),
    ("OSError: [Errno 24] Too many open files", FILES, None, "ulimit -n"),
    ("OSError: [Errno 23] Too many open files in system", FILES, None, "fs.file-max"),
    ("RuntimeError: received 0 items of ancdata", FILES, None, "set_sharing_strategy"),
    (OPEN + ": Too many open files (24)", FILES, None, "ulimit -n"),
    (OPEN + ": No space left on device (28)", SHARED, None, "--shm-size"),
    (
        "    sl = self._semlock = _multiprocessing.SemLock(\nOSError: [Errno 28] No space left on device",
        SHARED,
        None,
        "--shm-size",
    ),
    ("OSError: [Errno 28] No space left on device: '/dev/shm/joblib_folder_7'", SHARED, None, "--shm-size"),
    (
        "ValueError: Free memory on device (6.00/24.00 GiB) on startup is less than desired GPU memory utilization "
        "(0.9, 21.60 GiB).",
        "other-process",
        None,
        "gpu_memory_utilization to less than the share that is free, which is 0.25",
    ),
    (MMAP.format(128, "/torch_71_82_64001"), "mapping-limit", 128, "max_map_count"),
    (MMAP.format(4096, "filename not specified"), "mapping-limit", 4096, "clone"),
    (MMAP.format(8 * GIB, "/torch_71_82_3"), HOST, 8 * GIB, "num_workers"),
    (MMAP.format(9 * GIB, "/models/" + "long-name/" * 20 + "1.safetensors"), HOST, 9 * GIB, "ulimit -v"),
    ("$ Torch: unable to mmap memory: you tried to mmap 0GB.", HOST, None, "ulimit -v"),
]
SUSPECT = [
    ("UR backend failed. UR backend returns:40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)", "unknown", None, "xpu-smi"),
    (NATIVE + "-5 (PI_ERROR_OUT_OF_RESOURCES) -5 (PI_ERROR_OUT_OF_RESOURCES)", "unknown", None, "xpu-smi"),
    (NATIVE + "38 (UR_RESULT_ERROR_OUT_OF_HOST_MEMORY)", HOST, None, "RAM"),
    ("ncclUnhandledCudaError: Call to CUDA function failed.", "unknown", None, "NCCL_DEBUG"),
    *(
        (text, SHARED, None, "--shm-size")
        for text in (
            "job.sh: line 12:  4711 Bus error               (core dumped) python train.py",
            "Fatal Python error: Bus error",
            "  traceback : Signal 7 (SIGBUS) received by PID 77",
            "CalledProcessError: Command '['python', 'train.py']' died with <Signals.SIGBUS: 7>.",
        )
    ),
    *(
        (f"RuntimeError: {text}", "unknown", None, "smaller batch")
        for text in (
            "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm(handle)`",
            "CUDA error: CUBLAS_STATUS_INTERNAL_ERROR when calling `cublasGemmEx(handle)`",
            "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED",
            "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
            "cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate(handle)`",
            "cuFFT error: CUFFT_ALLOC_FAILED",
            "cuFFT error: CUFFT_INTERNAL_ERROR",
            "cublas runtime error : resource allocation failed at THCGeneral.cpp:1",
            "miopenStatusAllocFailed",
        )
    ),
    ("tensorflow.python.framework.errors_impl.InternalError: Blas GEMM launch failed", "unknown", None, "GROWTH"),
    ("XlaRuntimeError: FAILED_PRECONDITION: DNN library initialization failed.", "unknown", None, "PREALLOCATE"),
    *(
        (text, HOST, None, "dmesg")
        for text in (
            TORCHRUN.format(-9),
            "Root Cause (first observed failure):\n  exitcode  : -9 (pid: 77)\n  traceback : Signal 9 (SIGKILL)",
            "ProcessExitedException: process 2 terminated with signal SIGKILL",
            "CalledProcessError: Command '['python', 'train.py']' died with <Signals.SIGKILL: 9>.",
            "CalledProcessError: Command 'sh job.sh' returned non-zero exit status 137.",
            "[ERROR] [launch.py:325:sigkill_handler] ['python', 'train.py'] exits with return code = -9\n12 steps",
            "mpirun noticed that process rank 3 with PID 0 on node gpu7 exited on signal 9 (Killed).",
            "=   KILLED BY SIGNAL: 9 (Killed)",
            "YOUR APPLICATION TERMINATED WITH THE EXIT STRING: Killed (signal 9)",
            "srun: error: gpu7: task 2: Killed",
            "[rank: 1] Child process with PID 77 terminated with code -9. Forcefully terminating all other processes",
            "job.sh: line 12:  4711 Killed                  python train.py",
            "The exit codes of the workers are {SIGKILL(-9)}",
            "(1) The process is killed by SIGKILL by OOM killer due to high memory usage. (2) ray stop --force",
        )
    ),
]
UNEXPLAINED = [(OPEN, FILES, None, "ulimit -n"), (SEGMENT, SHARED, None, "--shm-size")]
ALL = CERTAIN + SUSPECT + UNEXPLAINED


def result(text):
    found = explain_text(text)
    return found.cause, found.severity, found.requested, found.total, found.free, found.summary, found.fixes


@pytest.mark.parametrize("case", ALL, ids=range(len(ALL)))
def test_each_message_is_one_error_with_its_cause_size_and_fixes(case):
    message, cause, requested, advice = case
    explanation = explain_text(message)
    assert (explanation.cause, explanation.requested) == (cause, requested)
    assert explanation.severity == ("fatal" if case in CERTAIN else "suspect")
    assert [error.count for error in explanation.errors] == [1]
    assert advice in " ".join(explanation.fixes)
    if case in SUSPECT:
        assert " may " in explanation.summary


def cut(text, width):
    return [line[start : start + width] for line in text.split("\n") for start in range(0, len(line), width)]


@pytest.mark.parametrize("message", [case[0] for case in ALL if "\x1b" not in case[0]])
def test_wrapping_changes_nothing(message):
    clean = result(message)
    for width in range(31, 122, 6):
        for lines in (cut(message, width), textwrap.wrap(message, width)):
            for frame in ("{}\r\n", "[rank1]: {}\n", "(Worker pid=812) {}\n", "│ {} │\n"):
                assert result("".join(map(frame.format, lines))) == clean, (width, frame)


def test_a_wrapped_line_keeps_its_rank_and_level():
    line = "[rank5]: WARNING the batch is skipped, because of this: " + XPU.format(1, 15, 0)
    explanation = explain_text("\n".join(cut(line, 40)))
    assert (explanation.rank, explanation.severity) == (5, "warning")


def test_the_caller_that_rich_prints_beside_a_message_is_no_part_of_it():
    console, handlers = pytest.importorskip("rich.console"), pytest.importorskip("rich.logging")
    message = XPU.format(1, 15, 0)
    for width in range(60, 160, 3):
        screen = console.Console(file=io.StringIO(), width=width)
        handlers.RichHandler(console=screen).emit(logging.LogRecord("", logging.ERROR, "job.py", 7, message, (), None))
        assert result(screen.file.getvalue()) == result(message)


def test_every_family_is_found_late_in_a_large_log(monkeypatch):
    monkeypatch.setattr(search, "SEARCHED_IN_FULL", 0)
    monkeypatch.setattr(search, "_PASTE", 0)
    for message, cause, *_ in ALL:
        assert explain_text(message).cause == cause
    assert explain_text("exit code 0\n" * (BLOCK_SIZE // 4) + TORCHRUN.format(-9)).cause == HOST


ORDINARY = [
    TORCHRUN.format(1),
    TORCHRUN.format(9),
    TORCHRUN.format(-11),
    TORCHRUN.format(-15),
    "Sending process 77 closing signal SIGKILL",
    "Unable to shutdown process 77 via Signals.SIGTERM, forcefully exiting via Signals.SIGKILL",
    "Failures:\n[1]:\n  exitcode  : -9 (pid: 78)\n  traceback : Signal 9 (SIGKILL) received by PID 78\n"
    "Root Cause (first observed failure):\n[0]:\n  exitcode  : 1 (pid: 77)",
    "[INFO] [launch.py:319:sigkill_handler] Killing subprocess 77\n['python'] exits with return code = 1",
    "process 0 terminated with signal SIGSEGV",
    "mpirun noticed that process rank 3 exited on signal 11 (Segmentation fault).",
    "srun: error: gpu7: task 2: Exited with exit code 1",
    "    if child.returncode == -9:",
    "episode 12: the agent was killed, exit code 1370, return -9.5",
    "0 Workers (tasks / actors) killed due to memory pressure (OOM), 2 Workers crashed due to other reasons",
    "google.api_core.exceptions.ResourceExhausted: 429 RESOURCE_EXHAUSTED: Quota exceeded",
    "StatusCode.RESOURCE_EXHAUSTED: Received message larger than max (5000000 vs. 4194304)",
    "Attempting to allocate 4 nodes. Attempting to reserve a port.",
    "NCCL INFO Allocated 4096 bytes of shared memory in /dev/shm/nccl-aB3xYz",
    f"{NCCL}Cuda failure 'invalid argument'\n\n{SEGMENT}",
    f"{NCCL}Cuda failure 700 'an illegal memory access was encountered'\n\n{NCCL}Failed to CUDA calloc 64 bytes",
    "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure 101 'invalid device ordinal'",
    SEGMENT + ", error: Permission denied (13)",
    NCCL + "fallocate: Failed to extend /dev/shm/nccl-aB3xYz to 4100 bytes, error: Interrupted system call (4)",
    "OSError: [Errno 28] No space left on device: posix_fallocate failed for /data/cache.bin",
    "    torch.save(state, path)\nOSError: [Errno 28] No space left on device",
    "signal.signal(signal.SIGBUS, handler)",
    OPEN + ": No such file or directory (2)",
    "RuntimeError: unable to mmap 4096 bytes from file </mnt/a.bin>: No such device (19)",
    "ImportError: libgomp.so.1: cannot allocate memory in static TLS block",
    "open files (-n) 1024\ncache status: not initialized, status internal error, the cluster is out of resources",
    NATIVE + "20 (UR_RESULT_ERROR_DEVICE_LOST)",
    "cuDNN error: CUDNN_STATUS_BAD_PARAM, CUBLAS_STATUS_INVALID_VALUE, CUFFT_INVALID_SIZE",
    "    except torch.cuda.OutOfMemoryError:",
]


@pytest.mark.parametrize("text", ORDINARY)
def test_other_failures_and_ordinary_lines_are_not_explained(text):
    with pytest.raises(GpuflowError, match="no out-of-memory error"):
        explain_text(text)


def test_a_kill_at_the_time_limit_is_not_blamed_on_memory():
    cancelled = "slurmstepd: error: *** STEP 5.0 ON gpu7 CANCELLED AT 2025-03-01T10:15:42 DUE TO TIME LIMIT ***"
    assert explain_text(f"{cancelled}\nsrun: error: gpu7: task 0: Killed").cause == "unknown"


def test_a_device_error_outranks_the_kill_that_follows_it():
    assert explain_text(f"{XPU.format(1, 15, 0)}\n{TORCHRUN.format(-9)}").cause == "capacity"


def test_an_out_of_memory_error_of_another_library_is_not_the_hosts():
    assert explain_text("cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 4,096 bytes (").cause == "unknown"
    assert explain_text("MemoryError").cause == HOST


def test_a_pool_that_backs_off_only_warns():
    line = "failed to allocate 4.00G (4294967296 bytes) from device: CUDA_ERROR_OUT_OF_MEMORY: out of memory"
    assert [error.severity for error in explain_text(line).errors] == ["warning"]


def test_a_tpu_program_is_set_against_its_memory():
    explanation = explain_text(TPU + "hbm. Used 20.50G of 15.75G hbm. Exceeded hbm capacity by 4.75G.")
    assert explanation.total == 15.75 * GIB
    assert "20.5 GiB" in explanation.summary


def test_every_cause_has_fixes():
    assert all(fixes_for(case[1]) for case in ALL)
