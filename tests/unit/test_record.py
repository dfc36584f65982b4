"""The run folder: torn and damaged files, thinning, secrets, and runs stored by earlier releases."""

import json
import shutil
import tracemalloc

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from recordings import unpack
from support import ROOT, TESTS
from synthetic import LOOP, write_run

import gpuflow
from gpuflow.advice.advise import advise
from gpuflow.errors import GpuflowError
from gpuflow.record import schema
from gpuflow.record.masking import mask_command
from gpuflow.record.reader import Run
from gpuflow.record.writer import WHOLE_NAMES, Writer
from gpuflow.report.summary import summary_lines
from gpuflow.report.view import ReportView

STORED = TESTS / "runs" / "format-1"
FILES = sorted(str(path.relative_to(STORED)) for path in STORED.rglob("*") if path.is_file())
ZIPPED = TESTS / "runs" / "format-1-zipped"
SEEDED = settings(derandomize=True, max_examples=80, deadline=None)


def changed_copy(factory, name, change, stored=STORED):
    folder = shutil.copytree(stored, factory.mktemp("run"), dirs_exist_ok=True)
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    return folder


def render(folder):
    report = advise(folder).report
    json.loads(ReportView(report).to_json())
    assert str(ReportView(report))
    assert summary_lines(report)
    assert sum(report.breakdown.shares().values() or [1]) == pytest.approx(1)
    return report


def test_the_stored_run_of_format_1_opens_whole():
    report = gpuflow.load_report(STORED)
    assert (report.verdict, report.steps, report.straggler_rank, report.warnings) == ("data-bound", 60, 1, [])
    assert (report.findings[0].cause, report.findings[0].stack[0].function) == ("too-few-workers", "__getitem__")
    assert report.loaders[0].transforms[0].name == "flip"
    assert (len(report.devices), report.evaluation.steps, report.memory.total) == (2, 8, 8 << 30)
    jsonschema.validate(report.to_dict(), json.loads((ROOT / "docs/report.schema.json").read_text()))


def test_the_stored_run_with_zipped_loaders_opens_whole():
    report = gpuflow.load_report(ZIPPED)
    assert (report.verdict, report.steps, [loader.batches for loader in report.loaders]) == ("data-bound", 40, [40, 40])
    finding = report.findings[0]
    assert sorted(site.line for site in (finding.change_at, *finding.also_change_at)) == [21, 22]


@pytest.mark.parametrize(("share", "kept"), [(0, 0), (0.5, 20)])
def test_lost_steps_are_said_to_be_lost(tmp_path_factory, share, kept):
    name = next(ZIPPED.rglob(schema.STEPS.file)).relative_to(ZIPPED)
    report = render(changed_copy(tmp_path_factory, name, lambda data: data[: int(share * len(data))], ZIPPED))
    assert "damaged" in report.headline
    assert f"is damaged: it holds {kept} of at least" in report.warnings[0]


def test_a_crash_keeps_its_lines_however_many_stacks_came_before(tmp_path, monkeypatch):
    monkeypatch.setattr("gpuflow.record.writer.MOST_NAMES", 100)
    writer = Writer(str(tmp_path), "process")
    sampled = [writer.stack_id([("a.py", line, "f")]) for line in range(100)]
    assert (sampled[-1], bool(writer.stack_id([("a.py", -1, "f")], vital=True))) == (0, True)
    writer.flush()
    assert (tmp_path / "process" / schema.EVENTS).read_text().count("could not be given a line") == 1


def test_a_new_line_is_still_named_after_endless_paths_through_a_library(tmp_path):
    writer = Writer(str(write_run(tmp_path)), schema.PROCESSES, "node0-0")
    library, call = "/lib/site-packages/deep.py", ("/lib/site-packages/torch/nn/modules/module.py", 9, "_call_impl")
    for line in range(3 * WHOLE_NAMES):
        writer.stack_id([(library, line, "inner"), (library, 1, "entry"), ("/project/train.py", 5, "main")])
    new = [(library, 7, "inner"), (library, 1, "entry"), ("/project/model.py", 77, "forward"), call, LOOP]
    identity = writer.stack_id(new)
    writer.flush()
    (process,) = Run(tmp_path).processes
    assert [frame.function for frame in process.stacks[identity]] == ["entry", "forward", "_call_impl", "main"]
    assert (process.stacks[identity][1].line, len(process.stacks) < WHOLE_NAMES) == (77, True)


def test_every_table_is_in_a_stored_run(tmp_path):
    unpack("busy_gpu", tmp_path)
    unpack("sft_with_lora", tmp_path)
    unpack("a_replay_buffer_that_fills", tmp_path)
    unpack("attached-a_thread_that_runs_python", tmp_path)
    stored = {path.name for folder in (TESTS / "runs", tmp_path) for path in folder.rglob("*.bin")}
    assert {table.file for table in schema.TABLES} <= stored


def with_end_replaced(factory, table, share, junk):
    name = next(ZIPPED.rglob(table.file)).relative_to(ZIPPED)
    return render(changed_copy(factory, name, lambda data: data[: int(share * len(data))] + junk, ZIPPED))


@settings(SEEDED, max_examples=25)
@given(st.sampled_from([schema.STEPS, schema.SIDE_FETCHES]), st.floats(0, 1))
def test_torn_steps_or_side_fetches_invent_no_batch(tmp_path_factory, table, share):
    report = with_end_replaced(tmp_path_factory, table, share, b"")
    assert sum(loader.batches for loader in report.loaders) == 2 * report.steps


@settings(SEEDED, max_examples=25)
@given(st.floats(0, 1), st.binary(min_size=1, max_size=200))
def test_damaged_side_fetches_leave_the_steps_and_the_verdict(tmp_path_factory, share, junk):
    report = with_end_replaced(tmp_path_factory, schema.SIDE_FETCHES, share, junk)
    assert (report.verdict, report.steps) == ("data-bound", 40)


@SEEDED
@given(st.sampled_from([name for name in FILES if name != schema.MANIFEST]), st.floats(0, 1))
def test_a_file_cut_at_any_byte_reads_as_a_prefix(tmp_path_factory, name, share):
    folder = changed_copy(tmp_path_factory, name, lambda data: data[: int(share * len(data))])
    assert not [warning for warning in render(folder).warnings if "part of it was skipped" in warning]
    whole = {source.folder.name: source for source in Run(STORED).processes}
    for source in Run(folder).processes:
        original, steps = whole[source.folder.name], source.read(schema.STEPS)["time"].tolist()
        assert source.events == original.events[: len(source.events)]
        assert steps == original.read(schema.STEPS)["time"].tolist()[: len(steps)]


@settings(SEEDED, max_examples=25)
@given(
    st.sampled_from(FILES),
    st.floats(0, 1),
    st.binary(min_size=1, max_size=300) | st.sampled_from([b"\xff" * 99, b"\x7f" * 99, b"\0" * 400, b"9"]),
)
def test_damage_gives_a_report_or_a_clear_error(tmp_path_factory, name, share, junk):
    def damage(data):
        at = int(share * len(data))
        return data[:at] + junk + data[at + len(junk) :]

    folder = changed_copy(tmp_path_factory, name, damage)
    tracemalloc.start()
    try:
        render(folder)
    except GpuflowError:
        assert name == schema.MANIFEST
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 100 << 20


@pytest.mark.parametrize("file", ["steps.bin", "events.jsonl"])
def test_damage_is_named(file, tmp_path_factory):
    name = next(
        name for name in FILES if name.startswith("processes") and name.endswith(file) and "workers" not in name
    )
    folder = changed_copy(tmp_path_factory, name, lambda data: data[:300] + b"\xfe" * 200 + data[500:])
    assert any(name in warning for warning in render(folder).warnings)


def test_a_writer_drops_the_torn_row_of_the_one_before(tmp_path):
    (tmp_path / schema.LAGS.file).write_bytes(schema.LAGS.pack(1, 0.5) + b"\1\2\3")
    writer = Writer(str(tmp_path))
    writer.row(schema.LAGS, 2, 0.25)
    writer.flush()
    assert (tmp_path / schema.LAGS.file).read_bytes() == schema.LAGS.pack(1, 0.5) + schema.LAGS.pack(2, 0.25)


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (["--hf-token", "abc", "--lr", "1"], ["--hf-token", "***", "--lr", "1"]),
        (["--api_key=abc", "db.password=abc"], ["--api_key=***", "db.password=***"]),
        (["sh", "-c", "WANDB_API_KEY=abc train --secret 'a b'"], ["sh", "-c", "WANDB_API_KEY=*** train --secret ***"]),
        (["s3://me:abc@host/x?token=abc&y=1"], ["s3://me:***@host/x?token=***&y=1"]),
        (["hf_" + "a" * 30, "Authorization: Bearer abc"], ["***", "Authorization: Bearer ***"]),
        (["--key=a", "--openai_key", "a", "--hfToken", "a"], ["--key=***", "--openai_key", "***", "--hfToken", "***"]),
        (["--db-pass", "a", "--password=a b&c"], ["--db-pass", "***", "--password=***"]),
        (["https://abc@host/x", "--monkey=a", "--bypass", "a"], ["https://***@host/x", "--monkey=a", "--bypass", "a"]),
        (["--max_tokens", "5", "--tokenizer=bert"], ["--max_tokens", "5", "--tokenizer=bert"]),
    ],
)
def test_secrets_are_masked(given, stored):
    assert mask_command(given) == stored
