"""What a cause returns: facts, the changes that would help, and what they would gain. Advice puts it into words."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from gpuflow.analysis.thresholds import LEAST_LEFT, WORTHWHILE
from gpuflow.record.events import Flag
from gpuflow.results import Basis, Frame, Settings

Facts = TypeVar("Facts")
# What would have to vanish for a gain to reach its ceiling: a class of time, or something narrower.
Limit = Literal[
    "data", "transfer", "compute", "host", "communication",
    "loader", "loaders", "crowding", "clock", "sharing", "uneven", "start", "stage", "work"
]  # fmt: skip


class Knob(Enum):
    """Something that a framework may have an argument for. The first five have DataLoader's names, and its values."""

    WORKERS = "num_workers"
    PIN = "pin_memory"
    PERSISTENT = "persistent_workers"
    PREFETCH = "prefetch_factor"
    IN_ORDER = "in_order"
    # These values are factors on what the job has now.
    BATCH = "batch"
    EVALUATION_BATCH = "evaluation batch"
    ACCUMULATION = "accumulation"
    SAVE_INTERVAL = "save interval"
    EVALUATION_INTERVAL = "evaluation interval"
    # These are switches.
    WORKER_PROCESSES = "worker processes"  # Workers are processes, and not threads.
    CACHE = "cache"
    OFFLOAD_PREDICTIONS = "offload predictions"
    DETECT_ANOMALY = "detect anomaly"
    USE_GPU = "use GPU"
    RESEED = "worker_init_fn"
    NO_PREFETCH = "no prefetching"  # A loader without workers refuses a prefetch_factor.
    GROUP_BY_LENGTH = "group by length"
    PADDING_FREE = "padding-free batches"
    RECOMPUTE = "recompute"  # 0 for no layer, or n for every nth
    STORE_REFERENCE = "store the reference's results"
    NATIVE_HALF = "float16 in place of bfloat16"
    VLLM = "vLLM"
    # These switches change how the model computes. The values are their names in a trial's settings.
    TF32 = "tf32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FUSED_OPTIMIZER = "fused_optimizer"
    CHANNELS_LAST = "channels_last"
    CUDNN_BENCHMARK = "cudnn_benchmark"
    COMPILE = "compile"


LOADER_KNOBS = (Knob.WORKERS, Knob.PIN, Knob.PERSISTENT, Knob.PREFETCH, Knob.IN_ORDER)
LOADER_NAMES = tuple(knob.value for knob in LOADER_KNOBS)
SPEEDUPS = tuple(Knob)[tuple(Knob).index(Knob.TF32) :]


class Places(NamedTuple):
    """The lines of a plain PyTorch script at which the changes in SPEEDUPS are made."""

    forward: Frame | None = None
    optimizer: Frame | None = None
    optimizer_name: str = ""
    model: str | None = None  # This is the model's variable name on the optimizer's line.
    device: str = "cuda"
    other_models: tuple[Frame, ...] = ()  # These lines call models that do not train.


class Change(NamedTuple):
    knob: Knob
    value: float


def changes_of(settings: Settings) -> list[Change]:
    return [Change(Knob(name), value) for name, value in settings.items()]


class Place(NamedTuple):
    """The record's `Place`, with its line looked up."""

    name: str
    kind: str = "call"
    at: Frame | None = None
    flags: dict[str, Flag] = {}  # noqa: RUF012
    unpacks: str | None = None


@dataclass(frozen=True)
class Origin:
    """The record's `Origin`, with its lines looked up and the loader's own settings among its values."""

    framework: str = "pytorch"
    version: str | None = None
    role: str | None = None
    program: str = ""
    library: str | None = None
    builder: str | None = None  # the module of that library that the user's line called
    place: Place | None = None
    trainer: Place | None = None
    used_at: Frame | None = None  # the user's line that led to the loader
    values: dict[str, Any] = field(default_factory=dict)
    fixed: tuple[str, ...] = ()
    most_workers: int | None = None
    own_workers: int | None = None
    spawns_with_cuda: bool = False
    main_is_guarded: bool = False
    in_notebook: bool = False
    cache_replaces: tuple[str, ...] = ()
    loader: int | None = None


class Spot(NamedTuple):
    """The user's frames, innermost first, and the library call beneath them."""

    stack: list[Frame]
    library_call: str | None = None
    library_line: Frame | None = None  # This is the innermost frame in a library other than torch.
    idiom: str | None = None  # the known slow way in which the line does its work
    loop: str = ""  # the header of the user's loop that runs it many times in a step


@dataclass(frozen=True)
class Gain:
    speedup: float | None = None
    range: tuple[float, float] | None = None
    basis: Basis | None = None
    ceiling: float | None = None
    limit: Limit | None = None
    next_bottleneck: str | None = None
    once: float = 0.0  # seconds that the change adds to each run, such as to fill a cache

    @property
    def is_sure(self) -> bool:
        """A range that reaches down to 1, as it is printed, promises nothing."""
        return self.range is None or round(self.range[0], 2) > 1

    @property
    def worth(self) -> float:
        """For ranking. Without a prediction, only half of what could be gained counts."""
        return self.speedup or (1 + (self.ceiling or 2 * WORTHWHILE - 1)) / 2

    @property
    def only_ceiling(self) -> Gain:
        """For a cause with no change whose gain can be predicted."""
        return Gain(ceiling=self.ceiling, limit=self.limit)

    def with_also(self, other: Gain) -> Gain:
        """Combines two predictions about separate parts of a run, whose savings add up."""

        def both(one: float | None, two: float | None) -> float:
            return 1 / max(1 / (one or 1) + 1 / (two or 1) - 1, LEAST_LEFT)

        low, high = map(both, self.range or (1, 1), other.range or (1, 1))
        speedup, ceiling = both(self.speedup, other.speedup), both(self.ceiling, other.ceiling)
        return replace(self, speedup=speedup, range=(low, high), ceiling=ceiling, limit="loaders")

    def within_one_ceiling(self, other: Gain) -> Gain:
        """Combines two predictions about separate parts of the same stall, so the ceiling stays as it is."""
        both, most = self.with_also(other), self.ceiling or float("inf")
        low, high = (min(most, one) for one in both.range or (1, 1))
        return replace(self, speedup=min(most, both.speedup or 1), range=(low, high))


@dataclass
class Diagnosis(Generic[Facts]):
    cause: str
    facts: Facts
    classes: tuple[int, ...] = ()  # The cause explains time of these classes.
    gain: Gain = field(default_factory=Gain)
    spot: Spot | None = None  # where the time or the memory goes
    change_at: Frame | None = None
    also_change_at: list[Frame] = field(default_factory=list)
    settings: Settings = field(default_factory=dict)  # DataLoader's arguments, on which the gain rests
    changes: list[Change] = field(default_factory=list)  # These are needed in addition to `settings`.
    origins: list[Origin] = field(default_factory=list)  # Each loader to change has one, the main loader first.
    places: Places = field(default_factory=Places)
    rank: int | None = None
    loader: int | None = None
    further_loaders: list[int] = field(default_factory=list)  # The same argument also sets these loaders.
    loader_stack: list[Frame] = field(default_factory=list)  # These frames of the user's built the loader.
    repeats: list[Diagnosis[Any]] = field(default_factory=list)  # the same cause, at other lines or loaders


def one_for_each_cause(diagnoses: list[Diagnosis[Any]]) -> list[Diagnosis[Any]]:
    first: dict[str, Diagnosis[Any]] = {}
    for diagnosis in diagnoses:
        if first.setdefault(diagnosis.cause, diagnosis) is not diagnosis:
            first[diagnosis.cause].repeats.append(diagnosis)
    return list(first.values())
