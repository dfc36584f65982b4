"""Turns a trace's steps into what the host must do to repeat them: delays, launches, copies, waits and syncs."""

import itertools

import numpy as np

from gpuflow.importers.activities import Activities
from gpuflow.importers.division import LONGEST_LATENCY
from gpuflow.importers.spans import Cover
from gpuflow.importers.steps import FETCH, UPDATE, steps_of

SAME_MOMENT = 30e-6
BLOCKED_CALL, USUAL_CALL = 50e-6, 8e-6  # a longer call, beside a busy device, was waiting for it


def plan_of(trace: Activities) -> list[list[dict]]:
    """For each step its phases, and for each phase its actions."""
    steps, actions = steps_of(trace), sorted(_launches(trace) + _syncs(trace), key=lambda action: action["at"])
    fetches = trace.marked(FETCH)
    for fetch in fetches[fetches["lane"] == steps.thread]:
        actions += [{"do": "nothing", "at": fetch[edge], "until": fetch[edge]} for edge in ("start", "end")]
    actions += [{"do": "nothing", "at": edge - 1e-9, "until": edge - 1e-9} for edge in steps.host[1:]]
    actions = sorted((one for one in actions if steps.host[0] <= one["at"] < steps.host[-1]), key=lambda a: a["at"])
    _add_delays(trace, actions, steps.host[0])
    return [
        _in_phases(trace, [action for action in actions if start <= action["at"] < end])
        for start, end in itertools.pairwise(steps.host)
    ]


def _launches(trace: Activities) -> list[dict]:
    work, launched, ready = trace.work, trace.launched_at("start"), trace.launched_at("end")
    main = np.bincount(work["lane"][trace.is_kernel & ~trace.is_collective]).argmax()
    by_end, pageable, busy = np.argsort(work["end"]), trace.named(work, "Pageable"), Cover(work)
    ends, stream_free, computed_until, actions = work["end"][by_end], {}, -np.inf, []
    for index in range(len(work)):
        start, end, _, stream, *_ = work[index].tolist()
        could_start, stream_free[stream] = max(ready[index], stream_free.get(stream, -np.inf)), end
        do = "upload" if trace.is_upload[index] else "download" if trace.is_download[index] else "kernel"
        do = "collective" if trace.is_collective[index] else do
        action = {"do": do, "id": index, "stream": 0 if stream == main else stream + 1, "seconds": end - start}
        if do == "kernel":  # the simulator runs one at a time
            action["seconds"], computed_until = max(0, end - max(start, computed_until)), max(computed_until, end)
        if trace.launch[index] < 0:
            continue
        call = trace.calls[trace.launch[index]]
        action |= {"at": launched[index], "until": call["end"], "thread": int(call["lane"]), "end": end}
        action["blocks"] = bool(do != "kernel" and end <= call["end"] + SAME_MOMENT and pageable[index])
        action["pageable"] = bool(pageable[index])
        # A trace does not say which stream waits for which. Late work that begins as other work ends must have.
        if start - could_start > SAME_MOMENT:
            near = by_end[np.searchsorted(ends, start - SAME_MOMENT) : np.searchsorted(ends, start + 1e-6)]
            action["after"] = [int(one) for one in near if work["lane"][one] != stream and ready[one] <= ready[index]]
            idle_since = np.r_[-np.inf, busy.end][np.searchsorted(busy.start, start)]
            if (hole := start - max(could_start, idle_since)) > LONGEST_LATENCY:
                action["hold"] = hole
        actions.append(action)
    return actions


def _syncs(trace: Activities) -> list[dict]:
    """Each waits for the work that ended last while it lasted, if there is any."""
    work, launched, actions = trace.work, trace.launched_at("start"), []
    for call in trace.calls[trace.named(trace.calls, "Synchronize")]:
        awaited = np.flatnonzero((launched < call["start"]) & (work["end"] <= call["end"] + 1e-6))
        last = [int(awaited[work["end"][awaited].argmax()])] if len(awaited) else []
        actions.append({"do": "sync", "at": call["start"], "until": call["end"], "after": last, "blocks": True})
    return actions


def _add_delays(trace: Activities, actions: list[dict], start: float) -> None:
    """The host's own time before each action's work is queued, without the time that it waited for the device."""
    busy = Cover(trace.work).holds(np.array([action["until"] for action in actions]))
    for action, beside_work in zip(actions, busy):
        call = action["until"] - max(action["at"], start)
        waited = action.get("blocks") or (beside_work and call > BLOCKED_CALL)
        own = min(call, USUAL_CALL) if waited else call
        if action["do"] == "upload" and action["blocks"]:  # staging, which comes before the device's part
            own = max(own, call - action["seconds"]) if not beside_work else own
        action["delay"] = max(0.0, action["at"] - start) + max(0.0, own)
        start = max(start, action["until"])


def _in_phases(trace: Activities, actions: list[dict]) -> list[dict]:
    times = np.array([action["at"] - 1e-9 for action in actions])
    fetching, updating = (Cover(trace.marked(name)).holds(times) for name in (FETCH, UPDATE))
    autograd = set(trace.operators["lane"][trace.named(trace.operators, "^autograd::engine|Backward")].tolist())
    backward = [at for at, action in enumerate(actions) if action.get("thread") in autograd]
    kernels = [at for at, action in enumerate(actions) if action["do"] == "kernel" and not fetching[at]]

    def phase(at: int) -> str:
        if fetching[at] or updating[at]:
            return "fetch" if fetching[at] else "optimizer"
        if backward and backward[0] <= at <= backward[-1]:
            return "backward"
        return "forward" if kernels[0] <= at <= (backward[0] if backward else kernels[-1]) else "between"

    groups = itertools.groupby(range(len(actions)), phase)
    return [{"phase": name, "actions": [actions[at] for at in members]} for name, members in groups]
