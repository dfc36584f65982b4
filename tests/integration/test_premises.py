"""What remedies rest on is read rightly from real jobs, and advice that is followed does no harm."""

import pytest
from pasting import apply_edits
from support import answer, causes, record, script, variant

from gpuflow.advice.advise import advise
from gpuflow.analysis.compare import compare

MIB = 1 << 20
HEAD = """
    import json, random, sqlite3, time
    import numpy as np, torch
    from harness import Model, Samples, on_gpu, train, update
    from torch import nn
    from torch.utils.data import DataLoader, Dataset, IterableDataset
"""


def first_finding(folder, job):
    return record(folder, script(folder, HEAD + job), gpus=1).report["findings"][0]


def remedies(findings):
    return [name for finding in findings for name in finding["remedies"]]


@pytest.mark.parametrize(
    ("opening", "named"),
    [("open(__file__, 'rb')", "dataset.store (a file)"), variant("sqlite3.connect('rows.db')", "sqlite3.Connection")],
)
def test_a_dataset_with_an_open_handle_is_not_given_workers_to_paste(opening, named, tmp_path):
    job = f"""
    dataset = Samples(320, lambda _: time.sleep(0.003) or torch.zeros(8))
    dataset.store = {opening}
    train(DataLoader(dataset, 8), 4)
    """
    finding = first_finding(tmp_path, job)
    assert (finding["cause"], finding["edits"], finding["settings"]) == ("too-few-workers", [], {})
    assert named in finding["fixes"][0]


def test_a_stream_that_every_worker_would_repeat_is_not_given_workers_to_paste(tmp_path):
    job = """
    class Stream(IterableDataset):
        def __iter__(self):
            return (time.sleep(0.003) or torch.zeros(8) for _ in range(320))
    train(DataLoader(Stream(), 8), 4)
    """
    finding = first_finding(tmp_path, job)
    assert (finding["edits"], "does not divide its samples" in finding["fixes"][0]) == ([], True)


NOISY = """
    class Noisy(Dataset):
        def __init__(self):
            self.dice = {}
        def __len__(self):
            return 160
        def __getitem__(self, index):
            time.sleep(0.003)
            return torch.full([8], self.dice.random(), dtype=torch.float64)
    seen = set()
    model, optimizer = on_gpu(Model(4))
    loader = DataLoader(Noisy(), 8)
    for epoch in range(10):
        for x in loader:
            seen.update(x[:, 0].tolist())
            update(model, optimizer, x.cuda())
    print(len(seen))
"""


@pytest.mark.parametrize(
    "dice", ["np.random.default_rng(0)", variant("random.Random(0)"), variant("np.random.RandomState(0)")]
)
def test_pasted_workers_keep_every_augmentation_and_bare_ones_are_caught(dice, tmp_path):
    job = script(tmp_path, HEAD + NOISY.format(dice))
    bare = script(tmp_path, job.read_text().replace("Noisy(), 8", "Noisy(), 8, num_workers=2"), "bare.py")
    before = record(tmp_path, job, gpus=1)
    apply_edits(before.report["findings"][0], [job])
    pasted, repeating = record(tmp_path, job, gpus=1), record(tmp_path, bare, gpus=1)
    assert [int(run.result.stdout) for run in (before, pasted, repeating)] == [1600, 1600, 80]
    assert [answer("compare", before.folder, run.folder, cwd=tmp_path)["same_work"] for run in (pasted, repeating)] == [
        True,
        False,
    ]
    assert any("dataset.dice" in warning for warning in repeating.report["warnings"])


@pytest.mark.parametrize(
    ("between_epochs", "kept"),
    [("pass", True), variant("dataset.side = epoch", False), ("dataset.crop.output_size = (8, epoch)", False)],
)
def test_workers_are_kept_only_if_the_dataset_stays_the_same(between_epochs, kept, tmp_path):
    job = f"""
    dataset = Samples(32)
    dataset.side, dataset.crop = 0, nn.AdaptiveAvgPool2d((8, 0))
    model, optimizer = on_gpu(Model(4))
    loader = DataLoader(dataset, 8, num_workers=2, worker_init_fn=lambda _: time.sleep(0.1))
    for epoch in range(15):
        {between_epochs}
        for x in loader:
            update(model, optimizer, x.cuda())
    """
    finding = first_finding(tmp_path, job)
    assert (finding["cause"], "persistent_workers" in finding["settings"]) == ("worker-restart", kept)


def test_a_librarys_transform_that_the_script_changes_is_seen_without_workers_too(tmp_path):
    job = """
    class Cropped(Dataset):
        x, crop = torch.zeros(8), nn.AdaptiveAvgPool2d(8)
        def __len__(self):
            return 160
        def __getitem__(self, index):
            return time.sleep(0.003) or self.x
    model, optimizer = on_gpu(Model(4))
    loader = DataLoader(Cropped(), 8)
    for epoch in range(5):
        Cropped.crop.output_size = 8 + epoch
        for x in loader:
            x = x.cuda()  # a global that has the name of the dataset's attribute, and is none of its business
            update(model, optimizer, x)
    """
    finding = first_finding(tmp_path, job)
    assert (finding["settings"].keys() & {"num_workers", "persistent_workers"}, finding["notes"]) == (
        {"num_workers"},
        [],
    )


def test_workers_go_to_the_loader_that_fills_a_queue_and_not_to_the_one_that_empties_it(tmp_path):
    job = """
    class Patches(Dataset):
        def __init__(self):
            self.volumes, self.ready = iter(DataLoader(Samples(40, lambda _: time.sleep(0.05) or 0))), []
        def __len__(self):
            return 40 * 32
        def __getitem__(self, index):
            if not self.ready:
                self.ready = [torch.zeros(8) + next(self.volumes)] * 32
            return self.ready.pop()
    train(DataLoader(Patches(), 8), 4)
    """
    report = record(tmp_path, script(tmp_path, HEAD + job), gpus=1).report
    changed = [
        frame["source"]
        for one in report["findings"]
        for edit in one["edits"]
        for frame in edit["at"]
        if "workers" in edit["paste"]
    ]
    assert [line[:12] for line in changed] == ["self.volumes"]
    assert report["samples_per_second"] * report["step_ms"] / 1000 == pytest.approx(8, rel=0.03)


def test_a_dataset_that_cannot_be_read_fails_nothing_and_is_not_called_safe(tmp_path):
    job = """
    class Secretive(Dataset):
        def __init__(self):
            self.nest = deep = []
            for _ in range(50):
                deep.append(deep := [])
        def __getattr__(self, name):
            raise (AttributeError if name == "__getitems__" else RuntimeError)(name)
        def __len__(self):
            return 320
        def __getitem__(self, index):
            return time.sleep(0.003) or torch.zeros(8)
    train(DataLoader(Secretive(), 8), 4)
    """
    assert "could not see all of the dataset" in " ".join(first_finding(tmp_path, job)["notes"])


def test_samples_and_real_tokens_are_counted_where_the_sequence_comes_first(tmp_path):
    job = """
    texts = [torch.ones(10 + 30 * (number % 2), dtype=torch.long) for number in range(8 * 60 + 1)]
    model, optimizer = on_gpu(nn.Sequential(nn.Embedding(5, 8, padding_idx=0), Model(2)))
    for x in DataLoader(texts, 8, collate_fn=nn.utils.rnn.pad_sequence):
        update(model, optimizer, x.cuda())
    """
    run = record(tmp_path, script(tmp_path, HEAD + job), gpus=1)
    # The command would also need a verdict, and whether so short a job gets one depends on the machine's speed.
    analysis = advise(run.folder)
    comparison = compare(analysis, analysis)
    assert comparison.samples_per_epoch == (481, 481)
    assert comparison.tokens_per_epoch[0] == pytest.approx(240 * 50 + 10, rel=0.01)
    assert run.report["samples_per_second"] * run.report["step_ms"] / 1000 == pytest.approx(8, rel=0.03)


def died(folder, job):
    return record(folder, script(folder, HEAD + job), gpus=1, status=1, env={"SIMGPU_MEMORY_GIB": "2"})


TOWER = """
    model, optimizer = on_gpu(nn.Sequential(nn.Linear(8, 1 << 16), *(nn.Sigmoid() for _ in range(14))))
"""


def test_a_model_that_trains_in_eval_mode_is_not_told_to_drop_its_gradients(tmp_path):
    job = """
    model.eval()
    for size in [64] * 20 + [1024]:
        optimizer.zero_grad()
        loss = model(torch.zeros(size, 8, device="cuda")).sum()
        loss.backward()
        optimizer.step()
    """
    findings = died(tmp_path, TOWER + job).report["memory"]["findings"]
    assert findings
    assert "gradients-off" not in remedies(findings)


@pytest.mark.parametrize(("given", "needless"), [("x", True), ("student(x)", False)])
def test_a_teacher_needs_no_gradients_unless_they_pass_through_it(given, needless, tmp_path):
    job = f"""
    student, optimizer = on_gpu(nn.Linear(8, 8))
    teacher = nn.Sequential(nn.Linear(8, 1 << 16), *(nn.Sigmoid() for _ in range(14))).cuda().eval()
    for x in DataLoader(Samples(10_000), 1024):
        x = x.cuda()
        target = teacher({given})
        (student(x) - target[:, :8]).sum().backward()
        optimizer.step()
    """
    first = died(tmp_path, job).report["memory"]["findings"][0]
    assert first["remedies"][0] == ("gradients-off-for-that-model" if needless else "smaller-batch")


@pytest.mark.parametrize(
    ("forward", "absent"),
    [
        ("loss = model(x).sum()", set()),
        (
            "with torch.autocast('cuda', torch.bfloat16): "
            "loss = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).sum()",
            {"recompute-activations", "half-precision-activations"},
        ),
    ],
)
def test_what_is_on_already_is_not_advised(forward, absent, tmp_path):
    job = f"""
    import torch.utils.checkpoint
    for x in DataLoader(Samples(10_000), 2048):
        x = x.cuda()
        {forward}
        loss.backward()
        optimizer.step()
    """
    advised = set(remedies(died(tmp_path, TOWER + job).report["memory"]["findings"]))
    assert "smaller-batch" in advised
    assert {"recompute-activations", "half-precision-activations"} - advised == absent


def test_a_job_that_dies_in_its_first_update_shows_its_gradients_and_keeps_its_batch(tmp_path):
    job = """
    model = nn.Sequential(nn.Linear(8, 8192), nn.Linear(8192, 16384)).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    for x in DataLoader(Samples(64), 8):
        update(model, optimizer, x.cuda())
    """
    run = died(tmp_path, job)
    memory = run.report["memory"]
    assert memory["split"]["gradients"] == pytest.approx(512 * MIB, rel=0.01)
    assert "smaller-batch" not in remedies(memory["findings"])
    summary = run.result.stderr[run.result.stderr.rindex("OutOfMemoryError") :]
    assert ("OUT OF MEMORY" in summary, "INCONCLUSIVE" in summary) == (True, False)


@pytest.mark.parametrize(
    ("holding", "remedy"),
    [
        ("table = torch.empty(1 << 30, dtype=torch.uint8, device='cuda')", "delete-the-variable"),
        ("table = torch.empty(1 << 30, dtype=torch.uint8, device='cuda')[:8]", "copy-the-slices"),
    ],
)
def test_a_tensor_that_is_held_in_vain_is_named_at_the_line_that_made_it(holding, remedy, tmp_path):
    job = f"""
    {holding}
    for x in DataLoader(Samples(10_000), 256):
        update(model, optimizer, x.cuda())
        {"table.sum()" if remedy == "copy-the-slices" else ""}
    """
    findings = died(tmp_path, TOWER + job).report["memory"]["findings"]
    assert (causes(findings)[0], findings[0]["remedies"][0]) == ("stale-tensors", remedy)
    assert findings[0]["stack"][0]["source"] == holding
