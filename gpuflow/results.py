"""The report. Its fields are the JSON's keys, so they may be added to but never renamed. None is "not measured"."""

from __future__ import annotations

from typing import Literal, TypeVar

from msgspec import Struct, convert, field, to_builtins

Verdict = Literal["data-bound", "transfer-bound", "compute-bound", "host-bound", "communication-bound", "inconclusive"]
Basis = Literal["measured", "replayed", "assumed"]
StageName = Literal[
    "start-up", "inference", "training", "generation", "evaluation", "checkpoints", "requeued", "after the last step"
]
Settings = dict[str, int | bool]
CLASSES = ("data", "transfer", "compute", "host", "communication")
DATA, TRANSFER, COMPUTE, HOST, COMMUNICATION = range(5)
Result = TypeVar("Result", bound=Struct)


def plain(result: Result) -> Result:
    """With Python numbers in place of NumPy's, which JSON and users' code do not take."""
    return convert(to_builtins(result, enc_hook=lambda number: number.item()), type(result))


class Frame(Struct, frozen=True):
    file: str
    line: int
    function: str
    source: str = ""
    cell: int | None = None  # in a notebook, the cell's execution count


class Breakdown(Struct):
    """Shares of the device's time. They sum to 1, or are all null when no step was seen."""

    data: float | None = None
    transfer: float | None = None
    compute: float | None = None
    host: float | None = None
    communication: float | None = None

    def shares(self) -> dict[str, float]:
        return {name: share for name in CLASSES if (share := getattr(self, name)) is not None}


class Edit(Struct, kw_only=True):
    """Text to type: in `code` at these lines, on the `command` line, or in a settings `file`."""

    paste: str
    kind: Literal["code", "command", "file"]
    where: str  # empty where `paste` stands for the whole call at those lines
    at: list[Frame] = []


class JobTime(Struct, kw_only=True):
    """A prediction for the whole of a finished job, with its start-up and its end."""

    recorded_seconds: float
    seconds: float
    seconds_range: tuple[float, float]
    speedup: float


class Finding(Struct, kw_only=True):
    cause: str  # its entry is in the manual's list of causes
    summary: str
    evidence: list[str] = []
    fixes: list[str] = []
    settings: Settings = {}  # those of the loader that change, under DataLoader's names
    paste: str | None = None  # the change, in the terms of the user's framework
    change_at: Frame | None = None  # the line that takes `paste`
    side_effects: list[str] = []  # what else the fix changes, such as random numbers
    predicted_speedup: float | None = None  # of the steps, from this fix alone
    speedup_range: tuple[float, float] | None = None
    ceiling: float | None = None  # the most that could be gained
    next_bottleneck: str | None = None  # the class that limits the job after the fix
    stack: list[Frame] = []  # the user's own frames, innermost first
    library_call: str | None = None  # the library function that `stack` calls
    rank: int | None = None
    loader: int | None = None
    also_change_at: list[Frame] = []  # other loaders that need the same change for this gain
    edits: list[Edit] = []  # all that the gain needs; `paste` is the first
    notes: list[str] = []  # those of `fixes` that must be read with the edits
    gain_basis: Basis | None = None  # what `predicted_speedup` rests on
    ceiling_reason: str | None = None  # what would have to vanish for the ceiling
    framework: str | None = None
    job: JobTime | None = None  # the gain for the whole job, if it ran to its end
    remedies: list[str] = []  # the names of those whose premises may hold, the best first. Empty where none is known
    library_line: Frame | None = None  # where the time goes inside a library's model or loop, which `stack` only starts


class Stretch(Struct, kw_only=True):
    """A part of the run, such as its training steps or its evaluation."""

    steps: int
    seconds: float
    step_ms: float | None
    verdict: Verdict
    breakdown: Breakdown
    start: float | None = None


class Stage(Struct, kw_only=True):
    """A part of the run's wall time. Together the stages are all of it."""

    name: StageName
    seconds: float
    share: float
    steps: int | None = None
    verdict: Verdict | None = None  # null where the time was not divided into classes
    breakdown: Breakdown = field(default_factory=Breakdown)
    finding: Finding | None = None


class Rank(Struct, kw_only=True):
    rank: int
    host: str
    device: str | None
    steps: int
    step_ms: float | None
    breakdown: Breakdown
    waits_for_others: float | None  # as a share of its time
    others_wait_for_it: float | None  # their mean wait, as a share of its time


class CardTime(Struct, kw_only=True):
    """Where one GPU's seconds went. Together they are the whole run."""

    start_up: float = 0.0
    computing: float = 0.0
    waiting_for_others: float = 0.0  # for another rank, or for another GPU of its own process
    stalled: float = 0.0  # by its own data, copies, host code or exchanges
    after_the_last_step: float = 0.0
    unused: float = 0.0  # the job was given it, and never used it


class Unexplained(Struct, kw_only=True):
    """The GPUs' time in the steps that the record cannot account for. None of it counts as compute."""

    seconds: float  # of all GPUs together
    share: float
    reasons: list[str]


class Device(Struct, kw_only=True):
    host: str
    index: int
    name: str | None
    uuid: str | None
    ranks: list[int]
    memory: int | None
    utilisation: float | None
    peak_memory_used: int | None
    power_watts: float | None
    temperature: float | None
    clock_mhz: float | None
    slowdown_reasons: list[str]
    time: CardTime | None = None  # null for a GPU that was not the job's


class Host(Struct, kw_only=True):
    host: str
    cores: float
    machine_cores: int
    cpu: float | None
    ram: int
    least_ram_available: int | None
    shm: int | None
    peak_shm_used: int | None
    disk_read_bytes: int | None
    cores_taken: float | None = None  # of the job's cores, by other programs


class Transform(Struct):
    name: str
    ms_per_sample: float
    share: float


class SlowSample(Struct):
    index: int
    ms: float
    name: str | None = None  # its file or key


class Line(Struct, kw_only=True):
    """A line of the user's code, and its share of some time."""

    share: float
    kind: str
    stack: list[Frame]
    library_call: str | None = None


class Loader(Struct, kw_only=True):
    id: int
    role: str
    type: str
    dataset: str | None
    iterable: bool
    background: bool
    created_at: Frame | None
    settings: dict[str, int | bool | str | None]
    length: int | None
    batches: int
    lost_share: float  # of the device's time
    wait_ms: float | None  # this and the other times are for one batch
    load_ms: float | None
    collate_ms: float | None
    sampler_ms: float | None
    pin_ms: float | None
    receive_ms: float | None
    cpu_share: float | None  # of making a batch; the rest waits for I/O
    worker_startup_ms: float | None
    epochs: int
    batch_bytes: int | None
    batch_shapes: list[str]
    transforms: list[Transform]
    slowest_samples: list[SlowSample]
    framework: str | None = None  # that built it, or runs the loop over it
    framework_version: str | None = None
    core_wait_ms: float | None = None  # the part of a batch's loading and collating in which it had no core


class Copies(Struct, kw_only=True):
    per_step: float
    bytes_per_step: float
    ms_per_step: float
    pinned_share: float | None
    blocking_share: float
    gigabytes_per_second: float | None


class ModelSize(Struct, kw_only=True):
    name: str | None = None
    parameters: int | None = None
    compute_ms: float | None = None
    transfer_ms: float | None = None
    launch_ms: float | None = None
    too_small: bool | None = None
    precision: str | None = None
    answer: str = "Unknown: no steady steps were recorded."


class Pattern(Struct, kw_only=True):
    """`oscillation`, `change` (of bottleneck) or `slowdown`."""

    kind: str
    summary: str
    period_steps: float | None = None
    period_seconds: float | None = None
    lines_up_with: list[str] = []
    stretches: list[Stretch] = []


class Hang(Struct, kw_only=True):
    summary: str
    seconds: float
    rank: int | None
    stack: list[Frame]
    waiting_ranks: list[int]


class Holder(Struct, kw_only=True):
    bytes: int
    blocks: int
    stack: list[Frame]
    variable: str | None = None
    with_graph: bool = False
    by_line: bool = False  # found by tracing allocations. The others are variables, found when the job died.
    slice_bytes: int | None = None  # where it holds slices of larger tensors, and so all of those: the slices' own size


class PhaseMemory(Struct, kw_only=True):
    phase: str
    allocated: int
    reserved: int
    peak: int | None
    ran_out: bool = False  # in this phase, whose figures are then those at the error


class MemorySplit(Struct, kw_only=True):
    parameters: int
    gradients: int
    optimizer_state: int
    batch: int
    activations: int


class Leak(Struct, kw_only=True):
    where: str  # device, host or workers
    bytes_per_step: float | None
    bytes_per_second: float
    grown: int
    steps_left: int | None
    seconds_left: float | None
    since: float
    level: int
    limit: int | None
    was_reserved: bool = False  # the growth fills memory that the process had reserved before, so it may end
    likely_a_buffer: bool = False  # it was reserved, and the job does reinforcement learning, which has replay buffers


class OutOfMemory(Struct, kw_only=True):
    time: float
    fatal: bool
    rank: int
    step: int
    phase: str
    evaluating: bool
    grad_enabled: bool
    requested: int
    total: int
    free: int
    allocated: int
    reserved: int
    batch: list[str]
    largest_earlier_batch: list[str]
    stack: list[Frame]


class Memory(Struct, kw_only=True):
    findings: list[Finding] = []
    rank: int | None = None
    total: int | None = None
    peak_allocated: int | None = None
    peak_reserved: int | None = None
    allocated: int | None = None
    cached: int | None = None
    outside_allocator: int | None = None
    other_processes: int | None = None
    split: MemorySplit | None = None
    phases: list[PhaseMemory] = []
    leaks: list[Leak] = []
    holders: list[Holder] = []
    oom: OutOfMemory | None = None
    caught_ooms: int = 0
    allocated_when_traced: int | None = None  # of which the holders `by_line` are a part


Precision = Literal["float32", "tf32", "float16", "bfloat16"]


class Part(Struct, kw_only=True):
    """Work in the steps beside the forward and backward passes that train."""

    kind: Literal["generation", "rewards", "frozen", "no_grad", "recompute"]
    name: str  # the class of the model, or of what called for the work
    share: float  # of the steps' time
    stack: list[Frame] = []
    library_call: str | None = None


class Generation(Struct, kw_only=True):
    """Sampling from a model, or stepping environments, on one rank. Rates are for the time that this takes."""

    seconds: float
    batch: float | None = None  # the sequences of one call, or the environments
    tokens_per_second: float | None = None  # null where some sequences of a batch may have ended early
    positions_per_second: float | None = None  # with the padding after those
    environment_steps_per_second: float | None = None


class Efficiency(Struct, kw_only=True):
    """How well the training steps use one device."""

    flops_per_step: float | None = None  # of matrix products, convolutions and attention, on one rank
    tflops: float | None = None
    peak_tflops: float | None = None  # dense, for this precision
    mfu: float | None = None  # `tflops` as a share of `peak_tflops`
    precision: Precision | None = None  # of most of the arithmetic
    samples_per_second: float | None = None  # of all ranks together
    tokens_per_second: float | None = None
    # The shares of time in which these were active, on cards that have NVML's GPM counters.
    sm_activity: float | None = None
    tensor_core_activity: float | None = None
    memory_activity: float | None = None
    findings: list[Finding] = []  # changes that make the same computing faster
    padding_share: float | None = None  # of the positions in the batches
    mfu_on_real_tokens: float | None = None  # `mfu` without the arithmetic on padding
    parts: list[Part] = []


class Share(Struct):
    """Something that takes a share of a trace's time. `ms` and `kernels` are for the trace of one rank."""

    name: str
    share: float
    ms: float
    kernels: int | None = None
    with_waits: float | None = None  # of idle time: its part of `breakdown`, which has the other ranks' waits for it


class Trace(Struct, kw_only=True):
    """What only a trace of torch.profiler shows."""

    files: list[str]
    gpu: str | None
    steps_from: Literal["profiler", "optimizer", "loader"] | None
    kernels: list[Share]
    operators: list[Share]
    modules: list[Share]  # by class, in the forward pass, where the trace has stacks
    tensor_core_share: float  # of the computing kernels' time, going by their names
    idle: list[Share]
    host_work: list[Share]  # in the long gaps; an empty name is Python code outside any operator
    exposed_communication: float | None  # that no computing hides
    waiting_for_ranks: float | None  # the part of that which is a wait for a slower rank


class Cost(Struct, kw_only=True):
    """What the job's GPUs were held for. Money is in the currency of the price that was given."""

    gpus: int
    gpu_hours: float
    lost_gpu_hours: float | None = None  # in which they did not compute, without any time that is unexplained
    lost_gpu_hours_a_day: float | None = None  # of such steps, so without the start and the end
    energy_kwh: float | None = None
    price: float | None = None  # of one GPU for an hour
    lost_money: float | None = None
    lost_money_a_day: float | None = None


class RunInfo(Struct, kw_only=True):
    folder: str
    command: list[str]
    started: float
    seconds: float
    state: Literal["running", "finished", "failed", "interrupted"]
    exit_status: int | None
    error: str | None
    torch: str | None
    overrides: Settings
    stack_source: str | None
    failed_in: str | None = None  # training, evaluation or prediction, where that is known
    error_at: Frame | None = None  # the innermost line of the user's that raised `error`


class Report(Struct, kw_only=True):
    schema: int = 1
    verdict: Verdict = "inconclusive"  # a class followed by "-bound", or "inconclusive"
    headline: str = ""  # the verdict as a sentence
    reason: str | None = None  # why the verdict is inconclusive
    steps: int = 0  # updates of the weights, or batches in a job that never trains
    step_ms: float | None = None  # the mean of the training steps after warm-up
    breakdown: Breakdown = field(default_factory=Breakdown)  # the share of the time in each class
    straggler_rank: int | None = None  # the rank that the others wait for
    straggler_doing: str | None = None  # what that rank does meanwhile
    findings: list[Finding] = []  # about waiting; a healthy job has none
    hints: list[str] = []
    blind_spots: list[str] = []  # what gpuflow cannot see in this job, and which figure that affects
    memory: Memory = field(default_factory=Memory)
    model: ModelSize = field(default_factory=ModelSize)
    gpu_used: bool | None = None
    samples_per_second: float | None = None
    step_classes: dict[str, int] = {}  # how many steps had each verdict
    phases_ms: dict[str, float] = {}  # the mean time of each phase of a step, on the device's clock
    startup_seconds: float | None = None  # from the start of the job to the end of warm-up
    warmup_steps: int | None = None  # early slow steps, which the verdict leaves out
    skipped_steps: int | None = None  # those in which a gradient scaler left the weights as they were
    training: Stretch | None = None
    evaluation: Stretch | None = None
    copies: Copies | None = None
    loaders: list[Loader] = []
    lines: list[Line] = []  # those that lose most time
    patterns: list[Pattern] = []  # what recurs or changes over the run
    hang: Hang | None = None
    ranks: list[Rank] = []
    devices: list[Device] = []
    hosts: list[Host] = []
    overhead: float | None = None  # the share of the steps' time that gpuflow's probes took
    warnings: list[str] = []  # what to know before trusting the figures
    run: RunInfo
    stages: list[Stage] = []  # the parts of the job's whole time
    tokens_per_second: float | None = None
    trace: Trace | None = None  # only for an imported trace
    efficiency: Efficiency = field(default_factory=Efficiency)
    unexplained: Unexplained | None = None  # null where no step was seen
    generation: Generation | None = None
    cost: Cost | None = None  # null where no GPU was used
