"""What platforms do to the measurements: clocks that drift or tick, launchers for each task, and NVML's view."""

import json
import random

import numpy as np
import pytest
from support import causes
from synthetic import write_run

from gpuflow import load_report
from gpuflow.probes.core.device_time import DeviceTime, Stamp
from gpuflow.record import schema
from gpuflow.record.reader import dtype_of

TICK = 1 / 64


def change_events(folder, kind, **fields):
    file = folder / schema.EVENTS
    events = map(json.loads, file.read_text().splitlines())
    file.write_text("".join(json.dumps(one | fields if one["event"] == kind else one) + "\n" for one in events))


def change_rows(folder, table, **columns):
    rows = np.fromfile(folder / table.file, dtype_of(table))
    for name, values in columns.items():
        rows[name] = values
    rows.tofile(folder / table.file)


@pytest.mark.parametrize("drift", [100e-6, -100e-6])
def test_lags_stay_right_for_hours_without_an_anchor(drift):
    """It starts behind a backlog. The stream is seen drained at one event in twenty."""
    clock, chance, errors = DeviceTime(), random.Random(0), []
    for number in range(30_000):
        recorded, lag = number * 0.5, 0.0 if number % 20 == 19 else chance.uniform(0.01, 0.3)
        stamp = Stamp((recorded + lag) * (1 + drift), recorded, recorded + (0.5 if lag else 30e-6))
        since_base = 0.0 if clock.base is None else float(np.float32(stamp.event - clock.base))
        errors.append(clock.place(stamp, since_base)[0] - lag)
    assert np.abs(errors[20:]).max() < 1.5e-3


def test_an_anchor_is_never_handed_back_for_reuse():
    clock, anchor = DeviceTime(), Stamp("anchor", 0.0)
    clock.use(anchor)
    assert clock.place(Stamp("a", 0.1), 0.3) == (pytest.approx(0.2), "a")
    clock.use(anchor)
    assert clock.place(Stamp("b", 5.0), 5.1) == (pytest.approx(0.1), None)
    clock.use(anchor)
    assert clock.place(Stamp("c", 6.0), 1.0) == (pytest.approx(0.1), "b")


@pytest.mark.parametrize("workers", [0, 4])
def test_a_clock_that_ticks_and_no_count_of_waits_do_not_turn_computing_into_io(tmp_path, workers):
    cpu, steps = 0.003, 1500
    ticks = np.diff(np.floor(np.arange(steps + 1) * cpu / TICK)) * TICK
    costs = {"data": cpu / 2 if workers else cpu, "compute": 1e-4, "batch": {"cpu": ticks, "queued": np.nan}}
    run = write_run(tmp_path / "run", steps=steps, workers=workers, machine={"cores": 2, "machine_cores": 2}, **costs)
    change_rows(run / "nodes" / "node0", schema.HOST, cpu=1.0 if workers else 0.5)
    report = load_report(run)
    assert report.loaders[0].cpu_share > 0.9
    assert max(finding.settings.get("num_workers", 0) for finding in report.findings) <= 3


@pytest.mark.parametrize(
    ("origin", "note"),
    [({}, "__main__"), ({"main_is_guarded": True}, None), ({"main_is_guarded": True, "in_notebook": True}, ".py file")],
)
def test_workers_that_are_spawned_come_with_what_they_need(tmp_path, origin, note):
    run = write_run(tmp_path / "run", data=0.05)
    process = run / "processes" / "node0-0"
    change_events(process, "loader", start_method="spawn")
    with open(process / schema.EVENTS, "a") as file:
        print(
            json.dumps({"event": "origin", "time": 0, "loader": 0, "place": {"name": "DataLoader"}, **origin}),
            file=file,
        )
    finding = load_report(run).findings[0]
    assert [note in text for text in finding.notes if "First" in text] == [True] * bool(note)
    assert "Allow up to 1.00 GiB of RAM" in finding.side_effects[-1]


@pytest.mark.parametrize(("others", "limited"), [([4, 5, 6, 7], False), ([0, 1, 2, 3], True)])
def test_a_launcher_for_each_task_has_the_cores_of_all(tmp_path, others, limited):
    machine = {"cores": 4, "machine_cores": 8, "core_limit": schema.AFFINITY, "cpus": [0, 1, 2, 3]}
    run = write_run(tmp_path / "run", ranks=2, data=0.1, data_cpu_share=1.0, machine=machine)
    (second := run / "nodes" / "node0-second").mkdir()
    (second / schema.EVENTS).write_text((run / "nodes" / "node0" / schema.EVENTS).read_text())
    change_events(second, "node", cpus=others)
    report = load_report(run).to_dict()
    assert ("cpu-limited" in causes(report["findings"]), report["hosts"][0]["cores"]) == (limited, 4 if limited else 8)
    assert len(report["devices"]) == 2


@pytest.mark.parametrize(
    ("limits", "clock", "throttled"),
    [((70, 70), 570, False), ((40, 70), 570, True), ((None, None), 570, False), ((None, None), 300, True)],
)
def test_a_power_cap_is_a_fault_only_where_it_was_lowered(tmp_path, limits, clock, throttled):
    node = write_run(tmp_path / "run", steps=1000) / "nodes" / "node0"
    change_events(node, "device", power_limit=limits[0], default_power_limit=limits[1])
    change_rows(node, schema.DEVICES, slowdown=4, clock=clock)
    assert causes(load_report(tmp_path / "run")["findings"]) == ["throttled"] * throttled


@pytest.mark.parametrize(
    ("utilisation", "verdict", "warns"),
    [(0.95, "compute-bound", False), (0.87, "compute-bound", True), (0.75, "inconclusive", False)],
)
def test_nvml_that_sees_less_is_never_passed_over(tmp_path, utilisation, verdict, warns):
    report = load_report(write_run(tmp_path / "run", steps=1000, utilisation=utilisation))
    assert (report.verdict, any("The driver saw the GPU busy" in text for text in report.warnings)) == (verdict, warns)


def test_nvml_that_sees_neither_the_job_nor_any_work_is_not_asked(tmp_path):
    run = write_run(tmp_path / "run", steps=1000, utilisation=0.0)
    assert load_report(run).verdict == "inconclusive"
    (run / "nodes" / "node0" / schema.DEVICE_PROCESSES.file).unlink()
    assert load_report(run).verdict == "compute-bound"
