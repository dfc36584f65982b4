"""tune, fit and rehearse, on real jobs."""

import sys

import pytest
from support import JOBS, WORKLOADS, answer, call, causes, gpuflow, on_gpus, script, variant

FAST_GPU = {"SIMGPU_TFLOPS": "200"}


def test_tune_finds_the_workers_and_shows_predicted_beside_measured(tmp_path):
    tuning = answer(
        "tune", "--yes", "--seconds", 2, "--rounds", 2, WORKLOADS / "cases.py", "one_worker", cwd=tmp_path, gpus=1
    )
    assert len(tuning["trials"]) <= 4
    assert tuning["settings"]["num_workers"] in (2, 3, 4)
    assert tuning["speedup_range"][1] > tuning["speedup"] > 1.5
    assert tuning["trials"][1]["predicted_speedup"] == pytest.approx(tuning["trials"][1]["measured_speedup"], rel=0.3)
    assert not any("random" in note for note in tuning["notes"])  # this dataset draws none


def test_tune_leaves_an_iterable_datasets_workers_alone(tmp_path):
    result = gpuflow(
        "tune", "--yes", "--seconds", 1, "--rounds", 2, WORKLOADS / "more_cases.py", "slow_stream", cwd=tmp_path, gpus=1
    )
    assert "num_workers=" not in result.stdout
    assert "The dataset is iterable" in result.stdout


def test_a_trial_that_fails_shows_why(tmp_path):
    result = gpuflow("tune", "--yes", script(tmp_path, "raise KeyError('no such column')"), cwd=tmp_path)
    assert result.returncode == 1
    assert "no such column" in result.stderr


@pytest.mark.parametrize(("model", "size", "batch"), [("resnet", 224, "16"), variant("transformer", 256, "{batch}")])
def test_fit_predicts_the_peak_and_finds_the_largest_batch(model, size, batch, tmp_path):
    def run(batch):
        return call(
            *on_gpus(1), sys.executable, JOBS / "sized_model.py", model, batch, size, cwd=tmp_path, env=FAST_GPU
        )

    command = [JOBS / "sized_model.py", model, batch, size]
    fit = answer("fit", "--yes", "--predict", 45, *command, cwd=tmp_path, gpus=1, env=FAST_GPU)
    assert len(fit["points"]) <= 4
    assert 45 not in [point["batch"] for point in fit["points"]]
    assert fit["predictions"]["45"] == pytest.approx(int(run(45).stdout), rel=0.05)
    assert fit["confirmed"]
    assert run(fit["largest"]).returncode == 0
    assert "out of memory" in run(int(fit["largest"] / 0.9) + 1).stderr
    assert 0 < fit["inference"]["per_unit"] < fit["training"]["per_unit"] / 2
    assert all(point["samples_per_second"] for point in fit["points"] if point["fits"])


@pytest.mark.variant
def test_fit_takes_the_batch_of_the_training_loader(tmp_path):
    job = """
        import torch
        from harness import Samples, on_gpu, update, wide_net
        model, optimizer = on_gpu(wide_net())
        with torch.no_grad():
            model(next(iter(torch.utils.data.DataLoader(Samples(10**6), 128))).cuda())
        for x in torch.utils.data.DataLoader(Samples(10**6), 32):
            update(model, optimizer, x.cuda())
    """
    fit = answer("fit", "--yes", "--gpu-memory", "1GiB", script(tmp_path, job), cwd=tmp_path, gpus=1)
    assert (fit["points"][0]["batch"], fit["effective_batch"]) == (32, 32)


def test_fit_is_not_fooled_by_a_script_that_halves_its_batch_and_answers_in_a_read_only_folder(tmp_path):
    job = """
        import sys, torch
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 64, 1), *(torch.nn.Sigmoid() for _ in range(6))).cuda()
        optimizer, batch = torch.optim.SGD(model.parameters(), 0.1), int(sys.argv[1])
        while True:
            try:
                for _ in torch.utils.data.DataLoader(range(10**6), batch):
                    model(torch.zeros(batch, 3, 512, 512, device="cuda")).sum().backward()
                    optimizer.step()
            except torch.OutOfMemoryError:
                batch //= 2
    """
    command = ["--yes", "--batch", 24, script(tmp_path, job), "{batch}"]
    fit = answer("fit", *command, cwd=tmp_path, gpus=1, env={"GPUFLOW_RUNS": "/proc/runs"})
    assert (fit["points"][0]["fits"], 12 <= fit["largest"] < 18) == (False, True)


def test_fit_caps_only_the_gpus_that_the_script_uses(tmp_path):
    job = """
        import torch
        model = torch.nn.Linear(8, 8).to("cuda:1")
        model(torch.ones(8, device="cuda:1"))
        raise SystemExit(f"capped: {[torch.cuda.get_per_process_memory_fraction(gpu) < 1 for gpu in (0, 1)]}")
    """
    assert "capped: [False, True]" in gpuflow("fit", "--yes", script(tmp_path, job), cwd=tmp_path, gpus=2).stderr


def test_an_evaluation_just_before_the_guard_stops_a_rehearsal_counts(tmp_path):
    job = """
        import torch
        model = torch.nn.Linear(8, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in torch.utils.data.DataLoader(torch.ones(64, 8), 4):
            model(x).sum().backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            model(next(iter(torch.utils.data.DataLoader(torch.ones(4, 8), 2))))
        torch.save(model, "best.pt")
    """
    stops = {"GPUFLOW_GUARD_KIND": "stop-before-write"}
    rehearsal = answer("rehearse", "--yes", script(tmp_path, job), cwd=tmp_path, env=stops)
    assert (rehearsal["evaluation_batches"], "best.pt" in rehearsal["summary"]) == (1, True)


def test_a_rehearsal_that_the_guard_stops_before_more_training_does_not_pass(tmp_path):
    job = """
        import torch
        def stage(width):
            model = torch.nn.Linear(8, width)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for x in (loader := torch.utils.data.DataLoader(torch.ones(64, 8), 4)):
                model(x).sum().backward()
                optimizer.step()
            with torch.no_grad():
                for x in loader:
                    model(x)
            torch.save(model, "best.pt")
        stage(1)
        stage(2)
        print("done")
    """
    stops = {"GPUFLOW_GUARD_KIND": "stop-before-write"}
    rehearsal = answer("rehearse", "--yes", script(tmp_path, job), cwd=tmp_path, env=stops, status=3)
    assert [frame["source"] for frame in rehearsal["not_reached"]] == ["stage(2)"]
    assert rehearsal["summary"].endswith("best.pt. Turn that off for the rehearsal.")


CONVOLUTIONS = """
    import sys, torch
    batch, side = int(sys.argv[1]), int(sys.argv[2])
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 64, 1), *(torch.nn.Sigmoid() for _ in range(6))).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(12):
        model(torch.zeros(batch, 3, side, side, device="cuda")).sum().backward()
        optimizer.step()
"""


@pytest.mark.variant
def test_fit_starts_from_a_batch_that_dies_and_shows_a_smaller_image(tmp_path):
    options = ["--yes", "--batch", 32, "--size", 512]
    fit = answer("fit", *options, script(tmp_path, CONVOLUTIONS), "{batch}", "{size}", cwd=tmp_path, gpus=1)
    assert not fit["points"][0]["fits"]
    assert 12 <= fit["largest"] < 18
    assert fit["micro_batch"] * fit["accumulation_steps"] == 32
    assert fit["largest_batch_by_size"]["256"] == pytest.approx(4 * fit["largest"], rel=0.15)


@pytest.mark.variant
def test_fit_varies_the_size_and_answers_for_another_card(tmp_path):
    options = ["--yes", "--size", 256, "--gpu-memory", "32GiB"]
    fit = answer("fit", *options, script(tmp_path, CONVOLUTIONS), 8, "{size}", cwd=tmp_path, gpus=1)
    assert (fit["varies"], fit["confirmed"]) == ("size", False)
    job, card = [sys.executable, "job.py", 8], {"SIMGPU_MEMORY_GIB": "32"}
    assert call(*on_gpus(1), *job, fit["largest"], cwd=tmp_path, env=card).returncode == 0
    assert call(*on_gpus(1), *job, int(1.1 * fit["largest"]), cwd=tmp_path, env=card).returncode == 1


@pytest.mark.parametrize(("grad", "status"), [(True, 1), (False, 0)])
def test_rehearse_reaches_evaluation_and_forecasts_it(grad, status, tmp_path):
    job = f"""
        import torch
        from harness import Samples, on_gpu, update, wide_net
        from torch.utils.data import DataLoader
        model, optimizer = on_gpu(wide_net())
        for epoch in range(1000):
            for x in DataLoader(Samples(10**8), 32):
                update(model, optimizer, x.cuda())
            with torch.set_grad_enabled({grad}):
                score = sum(model(x.cuda()).sum() for x in DataLoader(Samples(32 * 500), 32)).item()
    """
    rehearsal = answer("rehearse", "--yes", script(tmp_path, job), cwd=tmp_path, gpus=1, status=status)
    assert rehearsal["survives"] == (not grad)
    assert causes(rehearsal["memory"]["findings"])[:1] == ["eval-with-grad"] * grad
    peaks = {phase["phase"]: phase["peak"] for phase in rehearsal["memory"]["phases"]}
    assert (peaks["evaluation"] > 1.3 * peaks["forward"]) == grad


STAGED = """
    import sys, torch
    from harness import Samples, on_gpu, update, wide_net
    from torch.utils.data import DataLoader
    model, optimizer = on_gpu(wide_net())

    def score(batch):
        model.eval()
        with torch.no_grad():
            for x in DataLoader(Samples(20 * batch), batch):
                model(x.cuda())
        model.train()

    for epoch in range(int(sys.argv[1])):
        for x in DataLoader(Samples(10**6), 32):
            update(model, optimizer, x.cuda())
        score(32)
        if epoch == 10**6:
            score(64)
    score(10**5)
"""


def test_rehearse_goes_on_to_the_test_after_training(tmp_path):
    rehearsal = answer("rehearse", "--yes", script(tmp_path, STAGED), 50, cwd=tmp_path, gpus=1, status=1)
    assert rehearsal["summary"] == "The job runs out of memory in evaluation."
    assert not [fix for fix in rehearsal["memory"]["findings"][0]["fixes"] if "accumulat" in fix]


def test_rehearse_names_a_stage_that_it_cannot_reach_and_does_not_pass(tmp_path):
    command = ["--yes", "--seconds", 3, script(tmp_path, STAGED), 10**9]
    rehearsal = answer("rehearse", *command, cwd=tmp_path, gpus=1, status=3)
    assert rehearsal["survives"] is None
    assert [frame["source"] for frame in rehearsal["not_reached"]] == ["score(64)", "score(10**5)"]


def test_rehearse_stops_before_the_script_publishes_its_model(tmp_path):
    job = STAGED.replace("score(10**5)", "def push_to_hub(): raise SystemExit(9)\n    push_to_hub()")
    rehearsal = answer("rehearse", "--yes", script(tmp_path, job), 2, cwd=tmp_path, gpus=1, status=3)
    assert "before a call of push_to_hub" in rehearsal["summary"]


@pytest.mark.variant
def test_fit_does_not_confirm_a_batch_that_was_never_formed(tmp_path):
    job = """
        import sys, torch
        from harness import Samples, on_gpu, update, wide_net
        from torch.utils.data import DataLoader
        model, optimizer = on_gpu(wide_net())
        for epoch in range(20):
            for x in DataLoader(Samples(4), 2):
                update(model, optimizer, x.cuda())
            with torch.no_grad():
                for x in DataLoader(Samples(128), int(sys.argv[1])):
                    model(x.cuda())
    """
    fit = answer("fit", "--yes", "--batch", 32, script(tmp_path, job), "{batch}", cwd=tmp_path, gpus=1)
    assert (max(point["batch"] for point in fit["points"]), fit["confirmed"]) == (128, False)
    one_sample = 2 * 4 << 16  # a layer's input and its output
    assert fit["largest"] == pytest.approx((8 << 30) / one_sample, rel=0.4)


@pytest.mark.parametrize("platform", [{"SIMGPU_SPILL_GIB": "64"}, variant({"SIMGPU_UNIFIED_MEMORY": "1"})], ids=str)
@pytest.mark.variant
def test_fit_stays_on_a_card_whose_driver_never_refuses_memory(platform, tmp_path):
    job = """
        import torch
        from harness import Samples, on_gpu, update, wide_net
        model, optimizer = on_gpu(wide_net())
        for x in torch.utils.data.DataLoader(Samples(10**6), 3000):
            update(model, optimizer, x.cuda())
    """
    fit = answer("fit", "--yes", script(tmp_path, job), cwd=tmp_path, gpus=1, env=platform)
    assert (fit["points"][0]["batch"], fit["points"][0]["fits"]) == (3000, False)
    assert 5 << 30 < max(point["peak"] for point in fit["points"] if point["fits"]) < 8 << 30
