"""Processes that were killed, as the kernel, a scheduler or a launcher reports them."""

from __future__ import annotations

import re

from gpuflow.explain import fixes
from gpuflow.explain.model import Diagnosis
from gpuflow.explain.wording import Message, Wording, always

_CONFIRM = (
    "Confirm it: look for an out-of-memory kill in `dmesg -T`, `sacct -j JOB -o State,MaxRSS` "
    "or `kubectl describe pod POD`."
)
_PER_RANK = (
    "Each rank holds its own copy of what it loads. If the job dies at its start, load the weights with "
    'torch.load(path, mmap=True) or onto the "meta" device, offload less to the CPU, or start fewer ranks on a node.'
)
_RAY_FIXES = [
    "Run fewer tasks or actors on a node at once, by raising their num_cpus or memory.",
    "Find the process that grew in `ray logs raylet.out`, which lists the largest ones at each kill.",
    "Use nodes with more RAM, or lower object_store_memory to leave more to the workers.",
]


def _signal_9(message: Message) -> Diagnosis | None:
    # torchrun lists the ranks that it killed itself before the one that failed first.
    if "rootcause(firstobserved" in message.onward and "failures:" in message.before.rpartition("rootcause(")[2]:
        return None
    if re.search("dueto(?:timelimit|preemption|jobrequeue|nodefailure)", message.before + message.onward[:600]):
        return Diagnosis(
            "unknown",
            "A process was killed, but Slurm was ending the job for another reason. This shows no lack of memory.",
            ["Read Slurm's CANCELLED line. For a time limit, raise --time, or save checkpoints and resume."],
        )
    return Diagnosis(
        "host-ram",
        "A process was killed by signal 9. That usually means that the host, the container or the job ran out of RAM, "
        "not the GPU. It may also have been a person, a time limit or a launcher that was cleaning up.",
        [_CONFIRM, _PER_RANK, *fixes.fixes_for("host-ram")],
    )


_killed = always(
    "host-ram", "A process was killed outright. That is usually the kernel or the scheduler enforcing a limit on RAM."
)
_ray = always("host-ram", "Ray stopped a worker because its node was running out of RAM.", _RAY_FIXES)
_ray_lost = always(
    "host-ram",
    "A Ray worker vanished. The kernel may have killed it for want of RAM, but Ray says the same of a crash.",
    [_CONFIRM, "If there was no such kill, read the worker's own log for a crash.", *_RAY_FIXES],
)


def _launcher(phrase: bytes, lead: bytes = b"", then: bytes = b"", fragment: bool = True) -> Wording:
    return Wording(
        phrase, "Process killed by signal 9", _signal_9, severity="suspect", fragment=fragment, lead=lead, then=then
    )


_KILLED = "Process killed"
_SRUN_TASK = rb"srun:error:.{0,80}tasks?[\d,-]*:?"
# A shell reports signal 9 as 137. A colon or a fraction after it is source code or a measurement.
_STATUS = rb"(?:is|of|was|:)?\(?(?:-9|137)(?![\d:]|\.\d)"

WORDINGS = (
    Wording(b"killedbysignal:killed", "DataLoader worker killed", _killed),
    Wording(b"outofmemory:killedprocess", _KILLED, _killed),
    Wording(b"outofmemory:killprocess", _KILLED, _killed),
    Wording(b"oomkillevent", _KILLED, _killed),
    Wording(b"reason:oomkilled", _KILLED, _killed),
    Wording(b"outofmemory", _KILLED, _killed, fragment=True, lead=_SRUN_TASK, then=rb"(?!error|\.)"),
    Wording(b"killedduetothenoderunninglowonmemory", _KILLED, _ray),
    Wording(b"killedduetomemorypressure", _KILLED, _ray, lead=rb"[1-9]\d*workers\(tasks/actors\)"),
    Wording(b"rayoutofmemoryerror:morethan", _KILLED, _ray),
    Wording(b"killedbysigkillbyoomkiller", "Ray worker died", _ray_lost, severity="suspect"),
    _launcher(b"failed(exitcode:-9)", fragment=False),  # torchrun, and accelerate through it
    _launcher(b"terminatedwithsignalsigkill", fragment=False),  # torch.multiprocessing.spawn
    _launcher(b"diedwithsignals.sigkill", fragment=False),  # subprocess, and accelerate through it
    _launcher(b"exitswithreturncode-9", fragment=False),  # DeepSpeed
    _launcher(b"signal9(killed)", fragment=False),  # Open MPI
    _launcher(b"killed(signal9)", fragment=False),  # MPICH
    _launcher(b"sigkill(-9)", fragment=False),  # joblib
    _launcher(b"exitcode", then=_STATUS),
    _launcher(b"returncode", lead=rb"(?<!\.)", then=_STATUS),
    _launcher(b"withcode", lead=rb"terminated|exited", then=_STATUS),  # Lightning, Docker Compose
    _launcher(b"exitstatus", then=_STATUS),
    _launcher(b"signal9(sigkill)received"),
    _launcher(b"bysignal", lead=rb"killed|terminated", then=rb":?(?:9(?!\d)|sigkill)"),  # Intel MPI, GNU time
    _launcher(b"killed", lead=_SRUN_TASK + rb"|:line\d+:\d+"),  # srun, and a shell script
)
