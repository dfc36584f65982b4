"""The hours of its GPUs that a job held and lost, their energy, and what the lost ones cost."""

from __future__ import annotations

from msgspec.structs import replace

from gpuflow.analysis.evidence import Evidence
from gpuflow.analysis.facts.devices import mean
from gpuflow.analysis.facts.status import seconds_requeued
from gpuflow.record import events
from gpuflow.results import COMPUTE, Cost, Report

HOUR, HOURS_A_DAY, JOULES_IN_A_KWH = 3600.0, 24, 3.6e6


def cost_of(evidence: Evidence, report: Report) -> Cost | None:
    if not (report.gpu_used and report.ranks):
        return None
    cards = [(gpu, device) for gpu, device in zip(evidence.gpus.all, report.devices) if device.ranks or device.time]
    watched = {rank for _, device in cards for rank in device.ranks}
    # NVML may be absent, and of a large run only some machines are read.
    unwatched = sum(rank.rank not in watched and rank.device != "CPU" for rank in report.ranks)
    gpus, totals = len(cards) + unwatched, evidence.totals if evidence.outside else evidence.overall.totals
    steady = float(totals.sum()) / len(report.ranks)
    if not (gpus and steady > 0):
        return None
    # Only a whole run with probes knows its start and its end.
    held = sum(stage.seconds for stage in report.stages) - seconds_requeued(evidence.run) if report.stages else steady
    cost = Cost(gpus=gpus, gpu_hours=gpus * held / HOUR)
    if report.verdict != "inconclusive":
        times = [device.time for _, device in cards if device.time]
        computing = float(totals[COMPUTE]) * min(1.0, gpus / len(report.ranks))
        computing = sum(time.computing for time in times) if len(times) == gpus else computing
        not_lost = computing + (evidence.overall.unexplained(0, 0).seconds if evidence.cohort else 0.0)
        cost.lost_gpu_hours = max(0.0, gpus * held - not_lost) / HOUR
        cost.lost_gpu_hours_a_day = HOURS_A_DAY * max(0.0, gpus - not_lost / steady)
    watts = [mean(gpu.state["power"]) for gpu, _ in cards]
    if not unwatched and None not in watts:
        cost.energy_kwh = sum(filter(None, watts)) * held / JOULES_IN_A_KWH
    price = next(filter(None, (node.last(events.Price) for node in evidence.run.whole.nodes)), None)
    return at_price(cost, price.per_hour) if price else cost


def at_price(cost: Cost, price: float) -> Cost:
    lost, a_day = (hours and hours * price for hours in (cost.lost_gpu_hours, cost.lost_gpu_hours_a_day))
    return replace(cost, price=price, lost_money=lost, lost_money_a_day=a_day)
