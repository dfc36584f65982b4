"""Finds the smallest loader settings that get close to the best that the pipeline model sees."""

from __future__ import annotations

from dataclasses import replace

from gpuflow.analysis.predict.replay import Replay, Scenario
from gpuflow.analysis.thresholds import AT_THE_CEILING, CLOSE_ENOUGH, FRUITLESS_GAIN, FRUITLESS_TRIES, WORTH_A_SETTING

WORKER_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
PREFETCH_FACTORS = (4, 8, 16, 32)


def best_workers(replay: Replay, base: Scenario, most: int, ceiling: float) -> Scenario:
    gains = {base.workers: replay.gain(base)}
    fruitless = 0
    for workers in sorted({count for count in (*WORKER_COUNTS, most) if base.workers < count <= most}):
        best = max(gains.values())
        gains[workers] = replay.gain(replace(base, workers=workers))
        fruitless = fruitless + 1 if gains[workers] < FRUITLESS_GAIN * best else 0
        if fruitless >= FRUITLESS_TRIES or gains[workers] >= AT_THE_CEILING * ceiling:
            break
    target = CLOSE_ENOUGH * max(gains.values())
    enough = min(workers for workers, gain in gains.items() if gain >= target)
    too_few = max((workers for workers in gains if workers < enough), default=enough)
    while enough - too_few > 1:
        middle = (enough + too_few) // 2
        if replay.gain(replace(base, workers=middle)) >= target:
            enough = middle
        else:
            too_few = middle
    return replace(base, workers=enough)


def best_prefetch(replay: Replay, base: Scenario, most_in_flight: int) -> Scenario:
    deeper = [
        factor for factor in PREFETCH_FACTORS if base.prefetch < factor and 0 < factor * base.workers <= most_in_flight
    ]
    if not deeper or (best := replay.gain(replace(base, prefetch=deeper[-1]))) < WORTH_A_SETTING * replay.gain(base):
        return base
    candidates = (replace(base, prefetch=factor) for factor in deeper)
    return next(scenario for scenario in candidates if replay.gain(scenario) >= CLOSE_ENOUGH * best)


def if_it_helps(replay: Replay, base: Scenario, changed: Scenario) -> Scenario:
    return changed if replay.gain(changed) >= WORTH_A_SETTING * replay.gain(base) else base
