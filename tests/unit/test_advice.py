"""The words and edits for each framework, and a report that agrees with itself, on synthetic runs."""

import ast

import pytest
from gpuflow.dashboards.header import header
from gpuflow.dashboards.markup import as_html
from support import ROOT
from synthetic import GIB, tell, write_run

from gpuflow.advice.advise import advise
from gpuflow.advice.edits import edits_for
from gpuflow.analysis.diagnosis import Change, Knob, Origin, Place
from gpuflow.live.snapshots import Latest, Snapshot
from gpuflow.record import schema
from gpuflow.record.events import Flag
from gpuflow.record.writer import Writer
from gpuflow.report.finding import first_finding, rows_of
from gpuflow.report.summary import summary_lines
from gpuflow.report.view import ReportView
from gpuflow.results import Frame

LINE = Frame("/project/train.py", 7, "main")
WORKERS, PERSISTENT = Change(Knob.WORKERS, 4), Change(Knob.PERSISTENT, True)
HALF, TWICE = Change(Knob.BATCH, 0.5), Change(Knob.ACCUMULATION, 2)


def origin(framework, version, name="Call", kind="call", flags=None, **fields):
    place = Place(name, kind, LINE, flags or {})
    return Origin(framework, version, program="train.py", place=place, trainer=place, used_at=LINE, **fields)


def trainer(**fields):
    return origin(
        "transformers", "5.1", values={"per_device_train_batch_size": 6, "gradient_accumulation_steps": 3}, **fields
    )


@pytest.mark.parametrize(
    ("changes", "of", "pastes"),
    [
        ([WORKERS, PERSISTENT], trainer(), ["dataloader_num_workers=4, dataloader_persistent_workers=True"]),
        ([HALF, TWICE], trainer(), ["per_device_train_batch_size=3, gradient_accumulation_steps=6"]),
        ([PERSISTENT], trainer(name="run.yaml", kind="file"), ["dataloader_persistent_workers: true"]),
        ([WORKERS], trainer(name="run.json", kind="file"), ['"dataloader_num_workers": 4,']),
        ([HALF, TWICE], origin("ultralytics", "8.3", values={"batch": 16}), ["batch=8"]),
        ([HALF], origin("ultralytics", "8.3", values={"batch": -1}), []),
        (
            [Change(Knob.WORKERS, 1), Change(Knob.WORKER_PROCESSES, True)],
            origin("keras", "3.0", own_workers=0, values={"max_queue_size": 10}),
            ["workers=2, use_multiprocessing=True"],
        ),
        (
            [HALF, TWICE],
            origin("lightning", "2.6", "DataLoader", values={"batch_size": 8, "accumulate_grad_batches": 1}),
            ["DataLoader(..., batch_size=4)", "accumulate_grad_batches=2"],
        ),
        (
            [WORKERS, PERSISTENT],
            origin("pytorch", "2.4", "DataLoader", flags={"num_workers": Flag("--jobs ")}),
            ["--jobs 4", "DataLoader(..., persistent_workers=True)"],
        ),
        (
            [Change(Knob.IN_ORDER, False)],
            origin("pytorch", "2.6", "DataLoader", flags={"in_order": Flag(on="--ordered")}),
            ["DataLoader(..., in_order=False)"],
        ),
    ],
)
def test_a_change_is_put_as_its_user_types_it(changes, of, pastes):
    edits, notes = edits_for(changes, [of])
    assert ([edit.paste for edit in edits], notes) == (pastes, [])


@pytest.mark.parametrize(
    ("change", "of", "nearest"),
    [
        (Change(Knob.PREFETCH, 8), origin("ultralytics", "8.3"), "workers="),
        (WORKERS, origin("ultralytics", "8.3", fixed=("num_workers",)), 'cache="ram"'),
        (WORKERS, origin("keras", "3.0"), "PyDataset"),
        (Change(Knob.IN_ORDER, False), trainer(fixed=("in_order",)), "dataloader_num_workers"),
    ],
)
def test_a_change_that_is_not_offered_names_the_nearest(change, of, nearest):
    edits, (note,) = edits_for([change], [of])
    assert (edits, nearest in note) == ([], True)


@pytest.mark.parametrize(
    ("of", "said"),
    [
        (origin("transformers", "9.0"), "does not know the arguments of transformers 9.0"),
        (origin("ultralytics", None), "does not know the arguments of ultralytics"),
        (origin("brand_new", "1"), "does not know the arguments of brand_new"),
        (origin("pytorch", "2.4", library="timm"), "timm builds this loader"),
        (Origin(), "could not find the line"),
    ],
)
def test_what_is_not_known_falls_back_on_dataloader_and_says_so(of, said):
    (edit,), (note,) = edits_for([WORKERS], [of])
    assert ("num_workers=4" in edit.paste, said in note) == (True, True)
    assert edit.at == []  # the line that led to the loader does not build it


@pytest.mark.parametrize(
    ("source", "takes_it"), [("learn.fit_one_cycle(3)", False), ("dls = block.dataloaders(path, bs=8)", True)]
)
def test_a_place_is_given_only_if_it_can_take_the_text(source, takes_it):
    line = Frame("/project/train.py", 7, "main", source)
    (edit,), _ = edits_for([WORKERS], [Origin(library="timm", place=Place("DataLoader", at=line), used_at=line)])
    assert (edit.paste, edit.at) == ("num_workers=4", [line] * takes_it)


def test_a_call_that_unpacks_its_arguments_says_where_else_to_look():
    (edit,), (note,) = edits_for([WORKERS], [Origin(place=Place("DataLoader", at=LINE, unpacks="train_kwargs"))])
    assert (edit.at, "arguments from train_kwargs" in note) == ([LINE], True)


def with_events(folder, *events):
    writer = Writer(str(folder), schema.PROCESSES, "node0-0")
    for kind, fields in events:
        writer.event(kind, time=1, **fields)
    writer.flush()
    return advise(folder)


def test_the_gain_rests_only_on_settings_that_the_framework_offers(tmp_path):
    fields = {
        "loader": 0,
        "framework": "ultralytics",
        "version": "8.3",
        "fixed": ["prefetch_factor"],
        "most_workers": 2,
    }
    (finding,) = with_events(write_run(tmp_path, data=0.09), ("origin", fields)).report.findings
    assert (finding.settings, finding.paste) == ({"num_workers": 2}, "workers=2")
    assert finding.predicted_speedup == pytest.approx(100 / 46, rel=0.05)
    assert "could not find" in finding.edits[0].where


@pytest.mark.parametrize("guarded", [True, False])
def test_keras_gets_processes_to_paste_only_where_they_would_not_hang_the_script(guarded, tmp_path):
    fields = {
        "framework": "keras",
        "version": "3.1",
        "own_workers": 0,
        "spawns_with_cuda": True,
        "main_is_guarded": guarded,
    }
    run = with_events(write_run(tmp_path, data=0.03, data_cpu_share=1.0), ("origin", {"loader": 0, **fields}))
    finding = run.report.findings[0]
    assert (finding.paste is not None, "__main__" in finding.fixes[0]) == (guarded, not guarded)
    assert "use_multiprocessing=True" in (finding.paste or finding.notes[-1])
    assert "in every epoch" in finding.notes[0]


def test_every_medium_shows_the_same_rows(tmp_path):
    run = advise(write_run(tmp_path, data=0.045))
    view = ReportView(run.report)
    summary = " ".join(" ".join(line for line, _ in summary_lines(run.report)).split())
    page = "".join(map(as_html, header(Latest(snapshot=Snapshot(run)))))
    rows = [row for row in rows_of(run.report.findings[0]) if row.brief]
    assert {"cause", "line", "where", "paste", "gain"} <= {row.role for row in rows}
    for medium in (summary, " ".join(str(view).split()), view._repr_html_(), view.brief()._repr_html_(), page):
        assert [row.text for row in rows if row.text not in medium] == []


@pytest.mark.parametrize(
    ("costs", "basis", "shown", "ceiling"),
    [
        ({"data": 0.03}, "replayed", "About 3.", "if the GPU never waited for this loader"),
        ({"host": 0.03}, "assumed", "Perhaps 4.0x", "if the GPU never waited for Python code"),
        ({"transfer": 0.03}, "assumed", "Perhaps 4.0x", "if copies took no time"),
    ],
)
def test_a_gain_shows_its_basis_and_a_ceiling_what_sets_it(costs, basis, shown, ceiling, tmp_path):
    finding = advise(write_run(tmp_path, **costs, loader_length=200)).report.findings[0]
    (gain,) = (row.text for row in rows_of(finding) if row.role == "gain")
    assert (finding.gain_basis, finding.ceiling_reason) == (basis, ceiling)
    assert gain.startswith(shown)
    assert ("not measured" in gain, ceiling in gain) == (basis == "assumed", True)


def test_the_first_finding_is_about_the_stall_that_the_headline_names(tmp_path):
    # Halving the exchanges gains less than removing the host's code, but they are the larger stall.
    run = write_run(tmp_path, ranks=2, communication=0.02, host=0.015)
    sizes = dict.fromkeys(("parameters", "parameter_bytes", "gradient_bytes", "optimizer_bytes"), 10**7)
    report = advise(tell(run, "model", name="Net", device="cuda", parallel="ddp", **sizes)).report
    assert "gradient exchange" in report.headline
    assert [finding.cause for finding in report.findings] == ["gradient-sync", "slow-host-code"]
    assert report.findings[0].predicted_speedup < report.findings[1].predicted_speedup


def test_a_compute_bound_headline_names_the_stall_of_its_first_finding(tmp_path):
    report = advise(write_run(tmp_path, host=0.0012)).report
    assert report.headline == "The GPU computes 88% of the time. It waits 11% of the time for Python code."


def test_an_urgent_leak_leads_everywhere(tmp_path):
    report = advise(write_run(tmp_path, steps=2000, data=0.02, allocated=lambda step: GIB + (step << 20))).report
    text = str(ReportView(report))
    assert report.headline.startswith("Memory is leaking.")
    assert first_finding(report).cause == "leak"
    assert text.index("1. leak") < text.index("1. too-few-workers")


def test_one_cause_at_two_lines_is_one_finding(tmp_path):
    folder = write_run(tmp_path, host=0.03)
    node = Writer(str(folder), schema.NODES, "node0")
    other = node.stack_id([("/project/train.py", 77, "plot"), ("/project/train.py", 41, "main")])
    for step in range(200):
        node.row(schema.STACKS, 3 + step * 0.0401, 0.015, 1000, other)
    node.flush()
    (finding,) = advise(folder).report.findings
    assert finding.stack[0].function == "log_metrics"
    assert finding.evidence[-1].startswith("Also: plot (train.py:77) keeps the GPU waiting")


def test_without_a_gpu_nothing_speaks_of_utilisation(tmp_path):
    folder = write_run(tmp_path, steps=600, data=lambda rank, step: 0.3 * (step % 50 == 7))
    assert "Utilisation drops every 50 steps" in str(ReportView(advise(folder).report))
    for file in folder.glob("*/*/events.jsonl"):
        lines = file.read_text().replace('"device":"cuda"', '"device":"cpu"').splitlines(keepends=True)
        file.write_text("".join(line for line in lines if '"binding"' not in line and '"event":"device"' not in line))
    report = advise(folder).report
    assert report.patterns[0].summary.startswith("The model stops every 50 steps")
    assert "tilisation" not in str(ReportView(report))
    assert "this GPU" not in str(ReportView(report))


def test_the_analysis_holds_no_sentence():
    trees = [ast.parse(file.read_text()) for file in (ROOT / "gpuflow" / "analysis").rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    assert "too-few-workers" in texts
    assert [text for text in texts if isinstance(text, str) and " " in text and text.endswith(".")] == []


@pytest.mark.parametrize(
    ("line", "advice"),
    [(20, "That time goes in the loop of Transformers itself"), (33, "If that work only logs, saves or scores")],
)
def test_a_frameworks_own_code_is_not_for_its_user_to_move(line, advice, tmp_path):
    folder = write_run(tmp_path, host=0.03)
    next(folder.glob("nodes/*/stacks.bin")).unlink()
    node = Writer(str(folder), schema.NODES, "node0")
    stack = node.stack_id(
        [("/lib/site-packages/transformers/trainer.py", 9, "log"), ("/project/train.py", line, "main")]
    )
    for step in range(200):
        node.row(schema.STACKS, 3 + step * 0.0401, 0.03, 1000, stack)
    node.flush()
    run = with_events(folder, ("origin", {"loader": 0, "framework": "transformers", "version": "5.0"}))
    assert run.report.findings[0].fixes[0].startswith(advice)
