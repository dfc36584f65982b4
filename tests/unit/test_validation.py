"""scripts/validate-gpu cannot pass by accident, and goes on where it stopped."""

import os
import runpy
import sys

import pytest
from support import ROOT
from synthetic import write_run
from synthetic_traces import loop

from gpuflow import load_report

script = runpy.run_path(str(ROOT / "scripts" / "validate-gpu"))


@pytest.mark.parametrize("outcome", [lambda: ("skipped", ""), lambda: ("FAIL", ""), lambda: {}["missing"]])
def test_only_rows_that_passed_on_this_card_are_kept(tmp_path, outcome):
    ran = []

    def passes(check, subject):
        parts = {"part": {"first": lambda: ran.append(subject) or ("ok", ""), "second": check}}
        return script["run_parts"](parts, script["Commands"](tmp_path), tmp_path / "rows.json", subject)

    assert not passes(outcome, "card")
    assert passes(lambda: ("ok", ""), "card")
    assert not passes(outcome, "another card")
    assert ran == ["card", "another card"]


def test_commands_keep_pythonpath_and_stderr_and_end_in_time(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "mine")
    commands = script["Commands"](tmp_path)
    assert commands.env["PYTHONPATH"].split(os.pathsep)[-1] == "mine"
    outcome, detail = script["outcome_of"](lambda: commands.run(sys.executable, "-c", "exit('no ' + 'driver')"))
    assert (outcome, "no driver" in detail, "no driver" in commands.log.read_text()) == ("FAIL", True, True)
    commands.deadline = 0
    assert script["outcome_of"](lambda: commands.run("sleep", 60))[0] == "skipped"


@pytest.mark.parametrize(("compute", "outcome"), [(0.01, "ok"), (0.014, "FAIL")])
def test_live_shares_are_held_to_the_traces(tmp_path, compute, outcome):
    traced = load_report(loop(load=30_000).save(tmp_path / "trace.json")).to_dict()
    live = load_report(write_run(tmp_path / "run", data=0.03, compute=compute)).to_dict()
    assert script["compare_shares"](traced, live)[0] == outcome
