"""Several nodes, restarts and hangs, with real torchrun on loopback."""

import shutil
import sys

import pytest
from score import free_port
from support import GPUFLOW, TORCHRUN, answer, functions, gpuflow, record, script, start

JOB = """
    import os, sys, time, torch, torch.distributed as dist
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    store = dist.FileStore(f"store{attempt}", 2)
    dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)

    def write_log():
        time.sleep(0.04 * dist.get_rank())

    def wait_for_a_lock():
        time.sleep(300)

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, x in enumerate(torch.utils.data.DataLoader(torch.ones(200, 8), 4)):
        if step == 20 and sys.argv[1] == "crash" and not attempt:
            sys.exit(1)
        if step == 20 and sys.argv[1] == "hang" and dist.get_rank() == 1:
            wait_for_a_lock()
        model(x).sum().backward()
        optimizer.step()
        write_log()
    dist.destroy_process_group()
"""


def run_two_nodes(folder, outputs, *options):
    job, port = script(folder, JOB), free_port()
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes",
        2,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        port,
    ]
    nodes = [
        start(GPUFLOW, "run", "-o", output, *options, "--", *launch, "--node-rank", node, job, "plain", cwd=folder)
        for node, output in enumerate(outputs)
    ]
    for node in nodes:
        errors = node.communicate()[1]
        assert node.returncode == 0, errors


def assert_rank_one_is_blamed(report):
    assert (report["verdict"], report["straggler_rank"], report["run"]["state"]) == ("host-bound", 1, "finished")
    assert [rank["steps"] for rank in report["ranks"]] == [50, 50]
    assert functions(report["findings"][0])[0] == "write_log"


def test_two_nodes_join_one_run(tmp_path):
    run_two_nodes(tmp_path, ["shared", "shared"], "--join")
    assert_rank_one_is_blamed(answer("report", "shared", cwd=tmp_path))


@pytest.mark.variant
def test_separate_folders_merge_and_a_missing_node_is_named(tmp_path):
    run_two_nodes(tmp_path, ["first", "second"])
    assert any(
        "No record of 1 rank of 2 (1)" in warning for warning in answer("report", "first", cwd=tmp_path)["warnings"]
    )
    assert gpuflow("merge", "first", "second", "-o", "both", cwd=tmp_path).returncode == 0
    assert_rank_one_is_blamed(answer("report", "both", cwd=tmp_path))
    shutil.copytree(tmp_path / "second", tmp_path / "first", dirs_exist_ok=True)
    assert_rank_one_is_blamed(answer("report", "first", cwd=tmp_path))


def test_an_elastic_restart_continues_the_same_ranks(tmp_path):
    report = record(tmp_path, *TORCHRUN, "--max-restarts", 1, script(tmp_path, JOB), "crash").report
    assert [rank["rank"] for rank in report["ranks"]] == [0, 1]
    assert 60 <= report["steps"] <= 70
    assert report["straggler_rank"] == 1


def test_a_hang_names_the_rank_and_its_stack(tmp_path):
    with start(GPUFLOW, "run", "--", *TORCHRUN, script(tmp_path, JOB), "hang", cwd=tmp_path) as launcher:
        try:
            warning = next(line for line in launcher.stderr if "No step has ended" in line)
            hang = answer("report", cwd=tmp_path)["hang"]
        finally:
            launcher.terminate()
            launcher.communicate()
    assert "Rank 1 did not arrive" in warning
    assert (hang["rank"], hang["waiting_ranks"], functions(hang)[0]) == (1, [0], "wait_for_a_lock")
    assert answer("report", cwd=tmp_path)["hang"]["rank"] == 1


def test_slurm_tasks_get_their_ranks(tmp_path):
    job = """
        import torch
        for x in torch.utils.data.DataLoader(torch.ones(20, 8)):
            pass
    """
    report = record(tmp_path, script(tmp_path, job), options=["--join"], env={"SLURM_PROCID": "5"}).report
    assert [(rank["rank"], rank["steps"]) for rank in report["ranks"]] == [(5, 20)]
