"""Which of py-spy's samples are kept."""

from gpuflow.samplers.pyspy import _whole, stacks_in


def test_brief_samples_without_the_usual_root_do_not_outvote_a_long_wait_on_one_line():
    waiting = (1, 0.0, 1.7, [("job.py", 7, "decode"), ("job.py", 12, "<module>")])
    exiting = [(1, start, start + 0.01, [("job.py", line, "at_exit")]) for line, start in ((20, 1.7), (21, 1.71))]
    other_thread = (2, 0.0, 0.01, [("threading.py", 1, "_bootstrap")])
    assert _whole([waiting, *exiting, other_thread]) == [waiting, other_thread]


def test_what_autograds_thread_runs_is_put_on_top_of_the_loop():
    def event(kind, thread, seconds, name):
        return {"ph": kind, "tid": thread, "ts": seconds * 1e6, "name": name, "args": {"filename": "a.py", "line": 1}}

    trace = [event("B", 1, 0, "main"), event("B", 1, 0, "_engine_run_backward"), event("B", 3, 0, "_bootstrap")]
    trace += [event("B", 2, 1, "hook"), event("E", 2, 3, "hook")]
    trace += [event("E", 1, 4, "_engine_run_backward"), event("E", 1, 4, "main"), event("E", 3, 4, "_bootstrap")]
    found = [(thread, start, end, stack[0][2], len(stack)) for thread, start, end, stack in stacks_in(trace, 1)]
    assert sorted(found) == [
        (1, 0, 1, "_engine_run_backward", 2),
        (1, 1, 3, "hook", 3),
        (1, 3, 4, "_engine_run_backward", 2),
        (3, 0, 4, "_bootstrap", 1),
    ]
