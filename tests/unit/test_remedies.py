"""Every remedy has premises, and each premise has a job in which it holds and one in which it does not.

A new premise fails these tests until `JOBS` has its pair.
"""

import re
import typing
from types import SimpleNamespace

import pytest
from recordings import unpack
from synthetic import GIB, LOADING, add_epochs, edited, tell, write_run
from synthetic_attached import STARVED, write_attached

from gpuflow import load_report
from gpuflow.advice.advise import advise
from gpuflow.advice.findings import finding_of
from gpuflow.advice.remedies import REMEDIES
from gpuflow.advice.remedies.base import weigh
from gpuflow.analysis import premises as p
from gpuflow.analysis.causes import find_causes
from gpuflow.analysis.causes.host import HostSync, KernelLaunch
from gpuflow.analysis.diagnosis import Change, Diagnosis, Gain, Knob, Origin, Spot
from gpuflow.analysis.evidence import Evidence
from gpuflow.analysis.facts.idioms import SIGNS
from gpuflow.analysis.facts.status import run_info
from gpuflow.analysis.memory.usage import DeviceMemory
from gpuflow.analysis.premises import Case
from gpuflow.explain import Numbers, ProcessMemory
from gpuflow.record import events, schema
from gpuflow.record.reader import Run, SourceFrame
from gpuflow.record.writer import Writer
from gpuflow.results import HOST, Frame

USUAL = {
    "loader": {"id": 0, "site": 0, "type": "DataLoader", "batch_size": 32, "start_method": "fork"},
    "origin": {"loader": 0},
    "dataset": {"loader": 0, "changed_between_epochs": []},
    "habits": {"loader": 0},
    "unchanging": {"loader": 0, "transforms": ["Resize"], "bytes": 1000},
    "batch": {"loader": 0, "bytes": 1 << 24, "tensors": 2, "other_leaves": 0, "shapes": []},
    "binding": {"kind": "cuda", "memory": 8 * GIB},
    "identity": {},
    "compute": {"flops": [("matmul", "float32", 1e9)], "complete": True},
    "model": {"name": "Net", "device": "cuda", "parameters": 10**7, "parameter_bytes": 4 * 10**7}
    | {"gradient_bytes": 4 * 10**7, "optimizer_bytes": 0},
    "oom": {"step": 5, "requested": GIB, "limit": 8 * GIB, "total": 8 * GIB, "free": 0, "passes": 5, "trains": True}
    | {"allocated": 7 * GIB, "reserved": 7 * GIB, "grad_enabled": True, "evaluating": False},
    "crash": {"type": "OutOfMemoryError", "message": "CUDA out of memory", "site": 0},
}
OWN_LINE = Frame("/project/train.py", 9, "augment")


def case_of(folder, *, run=(), epochs=0, facts=(), given=(), dies_in=(), inside=False, found=(), span=None, **told):
    """`told` are events, by their fields that differ from the usual. `given` is how the loader was built."""
    if "attached" in told:
        evidence = Evidence(Run(write_attached(folder, STARVED, **told["attached"])))
        return Case(evidence, find_causes(evidence)[0])
    folder = write_run(folder, **{"steps": 60, "data": 0.02, "data_cpu_share": 1.0, **dict(run)})
    download = told.pop("download", None)
    if epochs:
        add_epochs(folder, epochs)
    if span:
        writer = Writer(str(tell(folder, "part", id=0, kind=span, name="Agent")), schema.PROCESSES, "node0-0")
        writer.row(schema.SPANS, float(Run(folder).processes[0].read(schema.STEPS)["time"][30]), 0.01, 1, 1, 0, 0)
        writer.flush()
    if "oom" in told:
        writer = Writer(str(folder), schema.PROCESSES, "node0-0")
        if line := told.pop("dies_at", None):
            (script := folder.with_suffix(".py")).write_text(line)
            dies_in = [(str(script), 1, "forward")]
        site = writer.stack_id([*dies_in, ("/project/train.py", 40, "main")])
        writer.flush()
        told = {"crash": {}, **told, "oom": {"site": site, **told["oom"]}}
    for kind, fields in told.items():
        tell(folder, kind, **USUAL[kind] | fields)
    record = Run(folder)
    evidence = Evidence(record)
    if download:
        site = SourceFrame(OWN_LINE.file, OWN_LINE.line - 1, OWN_LINE.function, "scores = scores.cpu()", True, None)
        evidence.copies = SimpleNamespace(download_bytes=download, downloads={(site,): 1.0})
    diagnosis = Diagnosis("", SimpleNamespace(**dict(facts)), origins=[Origin(**dict(given))], loader=0, **dict(found))
    return p.Case(evidence, diagnosis, DeviceMemory(evidence, record.processes[0], run_info(record)), inside)


def loading(*frames):
    return {"run": {"loading": [(f"/lib/site-packages/{file}", 1, function) for file, function in frames] + LOADING}}


def at(frame, library_call=None):
    return {"found": {"spot": Spot([frame] if frame else [], library_call)}}


def in_idiom(idiom, loop=""):
    return {"found": {"spot": Spot([OWN_LINE], idiom=idiom, loop=loop)}}


def died(parameters=GIB // 8, optimizer_state=0, **fields):
    return {
        "oom": {"footprint": {"parameters": parameters, "gradients": 0, "optimizer_state": optimizer_state}} | fields
    }


def holding(**fields):
    return died() | {"crash": {"variables": [{"name": "kept", "bytes": GIB, "tensors": 1, "site": 0} | fields]}}


def variable(**fields):
    return {"facts": {"variable": events.Variable("kept", GIB, 1, 0, **fields)}}


def leaking(where, was_reserved=False):
    return {"facts": {"leak": SimpleNamespace(where=where, was_reserved=was_reserved)}}


def on_card(capability, **fields):
    return {"binding": {"capability": capability}, "compute": fields}


def batch_of(*shapes, **fields):
    return {"batch": {"shapes": shapes, **fields}}


def accumulating(count):
    return {"given": {"values": {"gradient_accumulation_steps": count}}}


PLAIN, ON_CPU, WITH_WORKERS = {}, {"run": {"cpu_threads": 1}}, {"run": {"workers": 2}}
WAITING, STREAM, SPAWNS = (
    {"run": {"data_cpu_share": 0.0}},
    {"loader": {"iterable": True}},
    {"loader": {"start_method": "spawn"}},
)
DRAWS, LIGHTNING, INSIDE = {"habits": {"draws": True}}, {"given": {"framework": "lightning"}}, {"inside": True}
INFERS = {"oom": {"passes": 0, "trains": False, "grad_enabled": False}}
FULL_OF_WEIGHTS = died(parameters=7 * GIB, requested=GIB // 8)
RESIZES, IMAGES = loading(("PIL/Image.py", "resize")), "float32[32, 3, 224, 224]"
UNEVEN, EVEN = ({"facts": {"elements": {0: 100, 1: size}}} for size in (900, 100))
SHARED = {"facts": {"numbers": Numbers(other_processes=[ProcessMemory(pid=7, bytes=GIB)])}}
ALONE = {"facts": {"numbers": Numbers(own_process=GIB)}}
POOL = {
    "origin": {"own_workers": 1, "spawns_with_cuda": True},
    "found": {"changes": [Change(Knob.WORKER_PROCESSES, 1)]},
}
IN_A_LIBRARY = died() | {"dies_in": [("/lib/site-packages/transformers/loss.py", 1, "loss")]}
IN_A_GRAPH_LAYER = {"dies_in": [("/lib/site-packages/torch_geometric/nn/conv/message_passing.py", 1, "propagate")]}
GUARDED = {"given": {"main_is_guarded": True}}
# For each premise, a job in which it holds, and one in which it is false.
JOBS = {
    p.on_gpu: (PLAIN, ON_CPU),
    p.calls_the_model_whole: (PLAIN, {"span": "rollout"}),
    p.gpu_has_time: (PLAIN, {"run": {"data": 0.0}}),
    p.trains: (PLAIN, INFERS),
    p.may_train: (PLAIN, INFERS),
    p.never_trains: (INFERS, PLAIN),
    p.evaluates: (died(evaluating=True), PLAIN),
    p.is_known_to_accumulate: (accumulating(4), PLAIN),
    p.is_not_known_to_accumulate: (accumulating(1), accumulating(4)),
    p.batch_can_grow: (PLAIN, {"loader": {"batch_size": 128}}),
    p.runs_in_full_precision: ({"model": {"precision": "float32"}}, {"model": {"precision": "bfloat16"}}),
    p.stores_all_activations: ({"model": {"checkpointing": False}}, {"model": {"checkpointing": True}}),
    p.has_yet_to(Knob.BFLOAT16): (on_card(8.0), on_card(8.0, flops=[("matmul", "bfloat16", 1e9)])),
    p.has_yet_to(Knob.FLOAT16): (on_card(7.5), on_card(6.0)),
    p.has_yet_to(Knob.TF32): (on_card(8.0), on_card(8.0, tf32_matmul=True)),
    p.has_yet_to(Knob.CHANNELS_LAST): (on_card(8.0, channels_last=False), on_card(8.0, channels_last=True)),
    p.has_yet_to(Knob.FUSED_OPTIMIZER): (on_card(8.0, fused=False), on_card(8.0, fused=True)),
    p.has_yet_to(Knob.COMPILE): (on_card(8.0, has_triton=True), on_card(8.0, has_triton=True, compiled=True)),
    p.is_own_code: (at(OWN_LINE), at(OWN_LINE, "transformers.models.bert.forward")),
    p.works_on_arrays: (at(OWN_LINE, "numpy.lib.pad"), at(OWN_LINE, "librosa.feature.melspectrogram")),
    **{p.line_is(idiom): (in_idiom(idiom), in_idiom(None)) for idiom in (*SIGNS, "loop-over-weights", "python-loop")},
    p.dies_in_own_code: (died(), IN_A_LIBRARY),
    p.dies_on_one_sample: tuple(died(evaluating=True, batch=[f"float32[{rows}, 16000]"]) for rows in (1, 8)),
    p.dies_pairing_everything: tuple(died() | {"dies_at": line} for line in ("d = x[:, None] - x[None]", "d = x - y")),
    p.holds_earlier_outputs: (died(held_at_step_end=4 * GIB), died(step=0)),
    p.loops_in_python: (in_idiom("python-loop", "for row in rows"), at(OWN_LINE, "scipy.ndimage.rotate")),
    p.dies_in_a_library: (IN_A_LIBRARY, died()),
    p.dies_on_a_whole_graph: (died() | IN_A_GRAPH_LAYER, died(batch=["float32[900, 64]"]) | IN_A_GRAPH_LAYER),
    p.is_mostly_frozen: ({"model": {"frozen_bytes": 39 * 10**6}}, {"model": {"frozen_bytes": 0}}),
    p.batches_repeat: tuple(
        {"epochs": 3, "dataset": {"sampler": one}} for one in ("SequentialSampler", "RandomSampler")
    ),
    p.follows_a_large_download: tuple({"download": size} | at(OWN_LINE) for size in (1 << 26, 1 << 10)),
    p.graph_is_needless: (died() | {"crash": {"needless_graph": True}}, died()),
    p.loader_can_be_kept: (PLAIN, {"origin": {"library": "torchio"}, "dataset": {"rebuilt": True}}),
    p.dataset_keeps_no_state: (PLAIN, {"habits": {"uses_up": "dataset.patches"}}),
    p.is_in_the_frameworks_loop: (INSIDE, PLAIN),
    p.is_not_the_frameworks_loop: (PLAIN, INSIDE),
    p.waits_only_in_uploads: ({"facts": {"only_uploads": True}}, PLAIN),
    p.reads_values_back: (PLAIN, {"facts": {"only_uploads": True}}),
    p.may_fill_a_buffer: (leaking("host", was_reserved=True), leaking("host")),
    p.has_blocking_copies: ({"run": {"blocking": True}}, PLAIN),
    p.dataset_stays_off_the_gpu: (PLAIN, {"habits": {"uses_cuda": True}}),
    p.dataset_holds_nothing_open: (PLAIN, {"dataset": {"handles": [("dataset.file", "h5py.File")]}}),
    p.dataset_stays_the_same: (PLAIN, {"dataset": {"changed_between_epochs": ["dataset.size"]}}),
    p.dataset_works_without_workers: (PLAIN, {"dataset": {"worker_init": "data.open_files"}}),
    p.workers_draw_apart: (DRAWS, {"habits": {"generators": [{"path": "dataset.rng", "how": "PCG64", "state": 1}]}}),
    p.stream_divides_its_samples: (STREAM | {"habits": {"divides": True}}, STREAM),
    p.epoch_keeps_its_length: (PLAIN, {"dataset": {"epoch_for_each_worker": True}}),
    p.has_streams: (STREAM, PLAIN),
    p.loading_draws: (DRAWS, PLAIN),
    p.result_is_the_same_each_time: (PLAIN, DRAWS | {"facts": {"work": "augmenting"}}),
    p.script_can_be_imported: (SPAWNS | {"origin": {"main_is_guarded": True}}, SPAWNS),
    p.dataset_can_be_imported: (SPAWNS, SPAWNS | {"given": {"in_notebook": True}}),
    p.pool_can_import_the_script: (POOL | GUARDED, POOL),
    p.has_workers: (WITH_WORKERS, PLAIN),
    p.has_room_for_workers: (WITH_WORKERS, WITH_WORKERS | {"dataset": {"shards": 2}}),
    p.loader_is_built_once: (PLAIN, {"dataset": {"rebuilt": True}}),
    p.loading_computes: (PLAIN, WAITING),
    p.loading_waits: (WAITING, PLAIN),
    p.samples_repeat: ({"epochs": 3}, {"epochs": 1}),
    p.cache_fits: tuple({"facts": {"recipe": SimpleNamespace(bytes=size * GIB)}} for size in (1, 1000)),
    p.images_are_shrunk: (RESIZES, loading(("PIL/Image.py", "crop"))),
    p.files_are_jpeg: (loading(("PIL/JpegImagePlugin.py", "load")), loading(("PIL/PngImagePlugin.py", "load"))),
    p.transforms_run_on_tensors: (loading(("torchvision/transforms/functional.py", "rotate")), RESIZES),
    p.dataset_is_own_code: (
        PLAIN,
        {"run": {"loading": [("/lib/site-packages/datasets/table.py", 1, "get"), LOADING[1]]}},
    ),
    p.collates_by_default: (PLAIN, {"dataset": {"plain_collate": False}}),
    p.batch_has_many_parts: (batch_of(tensors=2000), PLAIN),
    p.batch_has_float_images: (batch_of(IMAGES), batch_of("float32[512, 32]", bytes=66 << 10)),
    p.batch_is_on_the_cpu: (PLAIN, batch_of(on_device=True)),
    p.dataset_fits_on_the_gpu: ({"loader": {"length": 100}}, {"loader": {"length": 100_000}}),
    p.slow_samples_are_known: ({"facts": {"slowest": [3]}}, {"facts": {"slowest": []}}),
    p.uses_ddp: ({"model": {"parallel": "ddp"}}, {"model": {"parallel": "fsdp"}}),
    p.exchanges_for_each_batch: tuple({"facts": {"repeats_exchanges": repeats}} for repeats in (True, False)),
    p.uses_fsdp: ({"model": {"parallel": "fsdp"}}, {"model": {"parallel": "ddp"}}),
    p.looks_for_unused_parameters: ({"model": {"find_unused_parameters": True}}, {"model": {"parallel": "fsdp"}}),
    p.uses_every_parameter: ({"compute": {}}, {"compute": {"complete": False}}),
    p.sends_whole_gradients: ({"model": {"compresses": False}}, {"model": {"compresses": True}}),
    p.uses_nccl: ({"identity": {"backend": "nccl"}}, {"identity": {"backend": "gloo"}}),
    p.has_several_ranks: ({"run": {"ranks": 2}}, PLAIN),
    p.batches_differ_in_size: (UNEVEN, EVEN),
    p.batches_are_alike: (EVEN, UNEVEN),
    p.batch_matters: (died(), FULL_OF_WEIGHTS),
    p.activations_matter: (died(), FULL_OF_WEIGHTS),
    p.model_fills_the_card: (FULL_OF_WEIGHTS, died()),
    p.batch_is_one: ({"given": {"values": {"batch_size": 1}}}, {"given": {"values": {"batch_size": 2}}}),
    p.dies_in_training: (died(), died(evaluating=True)),
    p.dies_in_the_optimizer: (died() | {"dies_in": [("/lib/torch/optim/adam.py", 1, "_multi_tensor_adam")]}, died()),
    p.dies_in_attention: (died() | {"dies_in": [("/project/model.py", 1, "attention")]}, died()),
    p.optimizer_has_state: (died(optimizer_state=GIB), INFERS),
    p.trains_all_weights: ({"model": {"frozen_bytes": 0}}, {"model": {"frozen_bytes": 39 * 10**6}}),
    p.no_backward_follows: (died(evaluating=True, trains=False), died(evaluating=True, trains=True)),
    p.keeps_slices: (holding(visible=1000), holding(visible=GIB)),
    p.keeps_a_graph: (holding(with_graph=True), holding()),
    p.grows_on_the_gpu: (leaking("device"), leaking("host")),
    p.grows_in_the_loop: (leaking("host"), leaking("workers")),
    p.grows_in_workers: (leaking("workers"), leaking("device")),
    p.variable_is_unused: (variable(unused=True), variable(copies_weights=True)),
    p.variable_copies_weights: (variable(copies_weights=True), variable(unused=True)),
    p.segments_can_expand: (died(expandable=False), died(expandable=None)),
    p.segments_are_fixed: (died(expandable=False), died(expandable=True)),
    p.shapes_vary: tuple(died(batch=["int64[8, 900]"], largest_batch=[f"int64[8, {n}]"]) for n in (100, 900)),
    p.another_process_holds_it: (SHARED, ALONE),
    p.another_library_holds_it: (ALONE, SHARED),
    p.is_limited: (died(limit=4 * GIB), died()),
    p.is_seen_from_outside: ({"attached": {}}, PLAIN),
    p.has_a_loader: (PLAIN, {"run": {"has_loader": False}}),
}
# A record can confirm these, and never refute them. In the second job they are unknown.
NEVER_REFUTED = {
    p.line_is_repeatable: ({"habits": {}}, DRAWS),
    p.shared_memory_has_room: ({"attached": {}}, {"attached": {"machine": {"shm": 1 << 26}}}),
    p.batches_ignore_training: ({"facts": {"behind_a_loader": True}}, {"facts": {"behind_a_loader": False}}),
    p.takes_any_shape: ({"compute": {}}, {"compute": {"compiled": True}}),
    p.fits_on_one_gpu: ({"facts": {"fits": True}}, {"facts": {"fits": False}}),
    p.clips_no_scaled_gradients: (PLAIN, LIGHTNING),
    p.only_reports: (at(Frame("/project/train.py", 9, "log_images")), at(OWN_LINE)),
    p.transforms_are_a_librarys: ({"unchanging": {}}, {"unchanging": {"own_code": True}}),
    p.labels_are_not_in_pixels: (batch_of(IMAGES, "int64[32]"), batch_of(IMAGES, "float32[32, 4]")),
    p.dataset_takes_lists: ({"dataset": {"takes_lists": True}}, PLAIN),
    p.stage_has_a_loader: ({"facts": {"has_loader": True}}, {"facts": {"has_loader": False}}),
}
NEVER_CONFIRMED = {p.uses_every_parameter}
PREMISES = list(dict.fromkeys(premise for remedy in REMEDIES for premise in remedy.premises))


def jobs_for(premise):
    name, is_a_fact, value = premise.__name__.partition("=")
    if not is_a_fact:
        return (JOBS | NEVER_REFUTED)[premise]
    pair = {"True": (True, False), "False": (False, True)}.get(value, (value, None))
    return tuple({"facts": {name: one}} for one in pair)


@pytest.mark.parametrize("premise", PREMISES, ids=lambda premise: premise.__name__)
def test_no_remedy_is_given_outright_to_a_job_without_its_premise(premise, tmp_path):
    with_it, without = (premise(case_of(tmp_path / str(n), **job)) for n, job in enumerate(jobs_for(premise)))
    assert with_it is (None if premise in NEVER_CONFIRMED else True)
    assert without is (None if premise in NEVER_REFUTED else False)
    for remedy in (remedy for remedy in REMEDIES if premise in remedy.premises):
        outright = weigh(remedy, lambda _: True)
        assert not (outright.is_a_guess or outright.mends or outright.checks)
        offer = weigh(remedy, lambda asked: without if asked is premise else True)
        if premise in remedy.helps:
            assert offer.is_a_guess if without is None else offer is None, remedy.name
        elif offer:  # it stands only with the words that make it safe
            assert [one.premise for one in (*offer.mends, *offer.checks)] == [premise], remedy.name
            assert all(one.mend for one in offer.mends) and all(one.check for one in offer.checks), remedy.name


@pytest.mark.parametrize(("helps", "predicted"), [(True, 1.5), (None, None)])
def test_a_remedy_that_is_only_worth_a_try_has_no_predicted_gain(helps, predicted, tmp_path):
    evidence = Evidence(Run(write_run(tmp_path, host=0.02)))
    spot = Spot([OWN_LINE]) if helps else None
    gain = Gain(1.5, (1.2, 1.8), "assumed", ceiling=2.0, limit="host")
    finding = finding_of(Diagnosis("host-sync", HostSync(3, []), (HOST,), gain, spot), evidence)
    assert (finding.predicted_speedup, finding.ceiling) == (predicted, 2.0)
    assert finding.fixes[0].startswith("Worth a try") == (helps is None)


def test_every_remedy_has_a_premise_and_a_name_of_its_own():
    assert [remedy.name for remedy in REMEDIES if not remedy.premises] == []
    assert len({remedy.name for remedy in REMEDIES}) == len(REMEDIES)


def test_no_job_here_is_for_a_premise_that_nothing_uses():
    assert [premise.__name__ for premise in JOBS | NEVER_REFUTED if premise not in PREMISES] == []


def test_a_premise_of_safety_that_may_be_unknown_says_what_to_check():
    unchecked = {one.premise for remedy in REMEDIES for one in remedy.safe if not one.check}
    assert {typing.get_type_hints(premise)["return"] for premise in unchecked} == {bool}


UNSEEN = {"dataset": {"complete": False, "changed_between_epochs": None}}


@pytest.mark.parametrize(
    "premise",
    [
        p.dataset_stays_off_the_gpu,
        p.dataset_holds_nothing_open,
        p.dataset_keeps_no_state,
        p.dataset_stays_the_same,
        p.dataset_works_without_workers,
        p.workers_draw_apart,
        p.result_is_the_same_each_time,
    ],
    ids=lambda premise: premise.__name__,
)
def test_a_dataset_that_could_not_be_read_leaves_its_premises_unknown(premise, tmp_path):
    assert premise(case_of(tmp_path / "run", **UNSEEN)) is None


@pytest.mark.parametrize(
    ("line", "same"), [("wave = self.aug(wave)", False), ("rotate(x, rng.uniform())", False), ("resample(wave)", None)]
)
def test_a_line_that_augments_is_never_one_to_store(line, same, tmp_path):
    case = case_of(tmp_path / "run", **DRAWS, **at(Frame("/project/data.py", 9, "load", line)))
    assert p.result_is_the_same_each_time(case) is same


def test_batches_that_draw_random_numbers_are_never_kept(tmp_path):
    assert not p.batches_repeat(case_of(tmp_path / "run", epochs=3, dataset={"sampler": "SequentialSampler"}, **DRAWS))


def test_a_job_that_was_stopped_may_yet_have_changed_its_dataset(tmp_path):
    assert p.dataset_stays_the_same(case_of(tmp_path / "run", run={"status": 130})) is None


def test_allocations_beside_a_loader_in_the_background_may_be_the_loops(tmp_path):
    case = case_of(tmp_path / "run", loader={"background": True}, habits={"uses_cuda": True})
    assert p.dataset_stays_off_the_gpu(case) is None


def advised(folder, **told):
    folder = write_run(folder, data=0.03, data_cpu_share=1.0)
    for kind, fields in told.items():
        tell(folder, kind, **USUAL[kind] | fields)
    return next(finding for finding in load_report(folder).findings if finding.cause == "too-few-workers")


@pytest.mark.parametrize(
    ("job", "begins"),
    [
        ({"habits": {"uses_cuda": True}}, "The dataset uses CUDA"),
        ({"dataset": {"handles": [("dataset.file", "h5py.File")]}}, "The dataset holds dataset.file (h5py.File) open"),
        (STREAM, "The dataset does not divide its samples"),
        (STREAM | UNSEEN, "First check that the dataset divides"),
    ],
)
def test_workers_that_would_do_harm_are_not_there_to_paste(job, begins, tmp_path):
    finding = advised(tmp_path / "run", **job)
    assert (finding.edits, finding.settings, finding.fixes[0][: len(begins)]) == ([], {}, begins)


def test_a_stream_that_divides_itself_is_not_told_to(tmp_path):
    finding = advised(tmp_path / "run", habits={"divides": True}, **STREAM)
    assert finding.settings["num_workers"] > 0
    assert not re.search("get_worker_info|[Ss]hard|divide", " ".join(finding.fixes))


def test_a_dataset_that_can_only_get_at_a_model_is_not_said_to_use_the_gpu(tmp_path):
    paths = ["dataset.table", "dataset.accelerator._models[0]._parameters['weight']"]
    cases = [case_of(tmp_path / str(number), dataset={"on_gpu": path}) for number, path in enumerate(paths)]
    cases.append(case_of(tmp_path / "runs it", dataset={"on_gpu": paths[1]}, habits={"uses_cuda": True}))
    assert list(map(p.dataset_stays_off_the_gpu, cases)) == [False, None, False]


def test_a_rank_that_was_killed_with_ram_to_spare_is_not_blamed_on_memory(tmp_path):
    run = write_run(tmp_path / "run", status=1)
    with edited(run, schema.HOST) as rows:
        rows["oom_kills"] = 0
    message = "\n======\ntrain.py FAILED\n------\ntraceback : Signal 9 (SIGKILL) received by PID 7"
    report = advise(tell(run, "crash", type="ChildFailedError", message=message, site=0, time=4)).report
    assert "want of memory" not in report.headline and "===" not in report.run.error
    assert "what sent the signal" in report.memory.findings[0].fixes[0]


@pytest.mark.parametrize(
    ("name", "cause", "given", "withheld"),
    [
        ("stops_only_in_its_copies", "host-sync", "upload-without-waiting", "read-values-later"),
        ("a_hand_written_recurrence", "kernel-launch", "larger-batch", "vectorise-the-loop"),
    ],
)
def test_a_remedy_that_the_loop_cannot_use_is_withheld(name, cause, given, withheld, tmp_path):
    unpack(name, tmp_path)
    (finding,) = (one for one in advise(tmp_path / "run").report.findings if one.cause == cause)
    assert (finding.remedies[0], withheld in finding.remedies) == (given, False)
    assert withheld in {remedy.name for remedy in REMEDIES}


@pytest.mark.parametrize(("length", "is_told"), [(None, True), (200, False)])
def test_a_job_without_epochs_is_told_to_make_fewer_updates_with_its_larger_batch(length, is_told, tmp_path):
    evidence = Evidence(Run(write_run(tmp_path, host=0.02, loader_length=length)))
    facts, changes = KernelLaunch(500, 0.02, 0.01), [Change(Knob.BATCH, 4)]
    finding = finding_of(Diagnosis("kernel-launch", facts, (HOST,), changes=changes), evidence)
    assert finding.remedies[0] == "larger-batch"
    assert any("by the same factor" in note for note in finding.notes) == is_told
    assert not any("prediction" in line for line in finding.evidence), "this diagnosis has none"


def test_a_loop_that_costs_both_python_and_launches_has_one_finding_with_both_gains(tmp_path):
    unpack("a_loss_that_loops_over_samples", tmp_path)
    report = advise(tmp_path / "run").report
    (finding,) = report.findings
    assert (
        1 / (1 - report.breakdown.host / 2) < finding.predicted_speedup <= finding.speedup_range[1] <= finding.ceiling
    )
