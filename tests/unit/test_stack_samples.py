"""Which of py-spy's samples are kept."""

from gpuflow.samplers.pyspy import _whole


def test_brief_samples_without_the_usual_root_do_not_outvote_a_long_wait_on_one_line():
    waiting = (1, 0.0, 1.7, [("job.py", 7, "decode"), ("job.py", 12, "<module>")])
    exiting = [(1, start, start + 0.01, [("job.py", line, "at_exit")]) for line, start in ((20, 1.7), (21, 1.71))]
    other_thread = (2, 0.0, 0.01, [("threading.py", 1, "_bootstrap")])
    assert _whole([waiting, *exiting, other_thread]) == [waiting, other_thread]
