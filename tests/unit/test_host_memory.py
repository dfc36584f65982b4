"""Memory on the host, on synthetic runs."""

import pytest
from synthetic import tell, write_run

from gpuflow.advice.advise import advise
from gpuflow.record import schema
from gpuflow.record.writer import Writer
from gpuflow.report.finding import first_finding

MIB = 1 << 20


@pytest.mark.parametrize(("kills", "cause"), [(1, "host-ram"), (0, "unknown")])
def test_a_killed_worker_is_blamed_on_ram_only_with_evidence(kills, cause, tmp_path):
    folder = str(write_run(tmp_path, status=1))
    rank, node = Writer(folder, schema.PROCESSES, "node0-0"), Writer(folder, schema.NODES, "node0")
    message = "DataLoader worker (pid 7) is killed by signal: Killed. "
    rank.event("crash", time=5, type="RuntimeError", message=message, site=0)
    node.row(schema.HOST, 5.5, 0.3, 400 << 30, 0, 0, 0, kills)
    rank.flush()
    node.flush()
    assert [finding.cause for finding in advise(tmp_path).report.memory.findings] == [cause]


@pytest.mark.parametrize("after_last_step", [[], [0.1], [0.7, 0.4, 0.1]])
def test_a_leak_in_ram_that_is_freed_at_exit_is_still_reported(after_last_step, tmp_path):
    node = Writer(str(write_run(tmp_path, steps=2000)), schema.NODES, "node0")
    node.event("member", time=3, pid=7, role="worker")
    levels = [second * 100 * MIB for second in range(20)]
    for second, level in enumerate([*levels, *(share * levels[-1] for share in after_last_step)], 4):
        node.row(schema.USAGE, second, second, level, level, 0, 1, 7)
    node.flush()
    (leak,) = advise(tmp_path).report.memory.leaks
    assert (leak.where, leak.bytes_per_second) == ("workers", pytest.approx(100 * MIB))


def test_pages_that_a_worker_inherits_at_its_parents_death_are_no_leak(tmp_path):
    node = Writer(str(write_run(tmp_path, status=-9, workers=2)), schema.NODES, "node0")
    node.event("member", time=3, pid=7, role="worker", owner=6)
    for moment, private, pid in ((4.0, 100 * MIB, 6), (4.0, float("nan"), 7), (4.2, 400 * MIB, 7)):
        node.row(schema.USAGE, moment, 1, 400 * MIB, private, 0, 1, pid)
    node.flush()
    assert advise(tmp_path).report.memory.leaks == []


def leaks_of(folder, levels, status=0):
    node = Writer(str(write_run(folder, steps=100 * len(levels), status=status)), schema.NODES, "node0")
    node.event("member", time=3, pid=7, role="worker")
    for second, level in enumerate(levels, 4):
        node.row(schema.USAGE, second, second, level * MIB, level * MIB, 0, 1, 7)
    node.flush()
    return advise(folder).report


@pytest.mark.parametrize("seconds", [37, 45, 49, 400, 409])
def test_growth_in_bursts_gets_one_answer_however_long_the_run(seconds, tmp_path):
    (leak,) = leaks_of(tmp_path, [500 + second // 10 * 300 + second * 7 % 5 for second in range(seconds)]).memory.leaks
    assert leak.bytes_per_second == pytest.approx(30 * MIB, rel=0.1)


@pytest.mark.parametrize(
    "level",
    [
        lambda second: 500 + min(second // 10, 3) * 300,
        lambda second: 500 + 300 * (second > 10) + 300 * (second > 50),
        lambda second: 500 + second // 10 % 4 * 300,
        lambda second: 500 + second * 7919 % 97 * 9,
    ],
    ids=["bursts that have ended", "two first times", "freed again", "noise"],
)
def test_other_steps_in_memory_are_no_leak(level, tmp_path):
    assert leaks_of(tmp_path, [level(second) for second in range(77)]).memory.leaks == []


def test_a_killed_job_leads_with_its_death_and_with_growth_that_was_levelling_off(tmp_path):
    levels = [2000 - 1500 * 0.7**second for second in range(30)]
    assert leaks_of(tmp_path / "finished", levels).memory.leaks == []
    headline = leaks_of(tmp_path / "killed", levels, status=-9).headline
    assert headline.startswith("The job was killed by SIGKILL. RAM had grown: in a worker by 1.46 GiB.")


@pytest.mark.parametrize(
    ("role", "mapped_each_second", "remedy"),
    [("rank", 0, "check-the-buffer"), ("rank", 100 * MIB, "find-the-list"), ("worker", 0, "share-the-index")],
)
def test_a_buffer_that_fills_is_told_from_a_leak(role, mapped_each_second, remedy, tmp_path):
    node = Writer(str(write_run(tmp_path, steps=2000)), schema.NODES, "node0")
    node.event("member", time=3, pid=7, role=role)
    for second in range(4, 24):
        node.row(schema.USAGE, second, second, second * 100 * MIB, second * 100 * MIB, 0, 1, 7)
        passing_batch = 300 * MIB * (second % 3 == 2)
        node.row(schema.MAPPED, second, 30_000 * MIB + second * mapped_each_second + passing_batch, 7)
    node.flush()
    report = advise(tmp_path).report
    assert report.memory.findings[0].remedies[0] == remedy
    assert ("leaking" in report.headline) == (remedy != "check-the-buffer")


@pytest.mark.parametrize("is_an_agent", [False, True])
def test_growth_in_reserved_memory_yields_to_advice_on_speed_only_where_a_buffer_is_likely(is_an_agent, tmp_path):
    sizes = dict.fromkeys(("parameters", "parameter_bytes", "gradient_bytes", "optimizer_bytes"), 1000)
    tell(
        write_run(tmp_path, steps=1000, host=0.02),
        "model",
        name="Net",
        device="cuda",
        has_environments=is_an_agent,
        **sizes,
    )
    node = Writer(str(tmp_path), schema.NODES, "node0")
    node.event("member", time=3, pid=7, role="rank")
    for second in range(4, 24):
        node.row(schema.USAGE, second, second, second * 100 * MIB, second * 100 * MIB, 0, 1, 7)
        node.row(schema.MAPPED, second, 30_000 * MIB, 7)
    node.flush()
    assert first_finding(advise(tmp_path).report).cause == ("slow-host-code" if is_an_agent else "leak")
