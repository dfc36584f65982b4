"""The What if tab: predicted throughput against the number of workers."""

from __future__ import annotations

from gpuflow import units
from gpuflow.advice.questions import what_if
from gpuflow.analysis.thresholds import CLOSE_ENOUGH
from gpuflow.analysis.whatif import WhatIf, main_feed
from gpuflow.errors import GpuflowError
from gpuflow.live.snapshots import Snapshot
from gpuflow.results import Settings

from .cards import Content, Contents
from .choices import Choices
from .markup import note, tag
from .summary_figures import workers_figure

WORKER_COUNTS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
ALWAYS_SHOWN = 8
FLAT_POINTS = 2  # beyond the count that is enough. They show that the curve has levelled off.


def what_if_tab(snapshot: Snapshot, choices: Choices) -> Contents:
    cores = choices.number("cores", "The number of cores", 0.1, 1e5)
    speed = choices.number("gpu_speed", "The GPU's speed", 0.01, 1000)
    prefetch = choices.number("prefetch_factor", "prefetch_factor", 1, 1024, whole=True)
    analysis = snapshot.within(choices.window)
    if analysis.report.verdict == "inconclusive":
        raise GpuflowError(f"There is nothing to replay without a verdict. {analysis.report.reason}")
    if (feed := main_feed(analysis.evidence)) is None:
        raise GpuflowError("This run has no DataLoader that can be replayed.")
    settings: Settings = {
        name: value for name in ("pin_memory", "persistent_workers") if (value := choices.switch(name)) is not None
    }
    settings |= {"prefetch_factor": int(prefetch)} if prefetch else {}
    recorded, answers = feed.info.num_workers, dict[int, WhatIf]()
    for workers in sorted({recorded, *WORKER_COUNTS}):
        answer = answers[workers] = what_if(analysis, settings | {"num_workers": workers}, cores, speed or 1.0)
        if answer.predicted_speedup is None:
            raise GpuflowError(answer.note or "This run cannot be replayed.")
        if workers >= max(ALWAYS_SHOWN, recorded) and _has_levelled_off(answers):
            break
    enough = _enough(answers)
    best = answers[enough]
    gain = f"{units.ratio(best.predicted_speedup)} this run's speed"
    outcome = (
        f"num_workers={enough} is enough. It gives {gain}, and the job is then {best.next_bottleneck}-bound."
        if _has_levelled_off(answers)
        else f"num_workers={enough} gives {gain}. The curve ends here, and more workers may gain more."
    )
    left_empty = {"the cores": cores, "the GPU's speed": speed, "prefetch_factor": prefetch}
    as_run = ", ".join(name for name, value in left_empty.items() if value is None)
    sentences = [
        *[f"An empty box keeps this run's value: {as_run}."] * bool(as_run),
        f"This comes from a replay, which matches the recorded time within {abs(best.model_error or 0):.1%}.",
        *dict.fromkeys(answer.note for count, answer in answers.items() if answer.note and count <= enough),
    ]
    lead = tag("p", "", f"With {units.plural(best.cores, 'core')}, {outcome}")
    text = tag("div", "", lead, note(" ".join(sentences)))
    return {"workers": Content(workers_figure(analysis.report, answers, recorded), text)}


def _enough(answers: dict[int, WhatIf]) -> int:
    top = max(answer.predicted_speedup or 0 for answer in answers.values())
    return next(count for count, answer in answers.items() if (answer.predicted_speedup or 0) >= CLOSE_ENOUGH * top)


def _has_levelled_off(answers: dict[int, WhatIf]) -> bool:
    enough = _enough(answers)
    return sum(count > enough for count in answers) >= FLAT_POINTS
