"""Which sampled stacks are a wait for a batch, on synthetic runs of a loop with no DataLoader."""

import pytest
from synthetic import LOOP, append_rows, edited, write_run

from gpuflow import load_report
from gpuflow.record import schema
from gpuflow.record.writer import Writer

BACKWARD = ("/lib/site-packages/torch/autograd/__init__.py", 9, "backward")
SOURCE = """def main():
    for batch in pipeline:
        batch = next(batches)
        while ready.empty():
            time.sleep(0.01)
        loss.backward()
        for name, value in slow_metrics().items():
            log(score(), next(counter))
        time.sleep(0.01)
"""


@pytest.mark.parametrize(
    ("line", "beneath", "verdict"),
    [
        (2, [], "data"),
        (2, [("/lib/site-packages/webdataset/filters.py", 3, "_batched")], "data"),
        (2, [("/lib/site-packages/tqdm/std.py", 3, "refresh")], "host"),
        (2, [("/usr/lib/python3.11/queue.py", 3, "put")], "host"),
        (3, [], "data"),
        (5, [], "data"),
        (7, [], "host"),
        (8, [], "host"),
        (9, [], "host"),
    ],
)
def test_only_the_wait_at_the_loops_head_is_data(line, beneath, verdict, tmp_path):
    (script := tmp_path / "train.py").write_text(SOURCE)
    run = write_run(tmp_path / "run", host=0.02, has_loader=False)
    with edited(run, schema.STEPS) as steps:
        steps["loader"] = schema.NO_LOADER
    (run / schema.NODES / "node0" / schema.STACKS.file).unlink()
    node = Writer(str(run), schema.NODES, "node0")
    waiting, training = [*beneath, (str(script), line, "main"), LOOP], [BACKWARD, (str(script), 6, "main"), LOOP]
    identities = [node.stack_id(stack) for stack in (waiting, waiting, training)] * 200
    append_rows(node, schema.STACKS, time=[3 + 0.01 * n for n in range(600)], duration=0.01, pid=1000, stack=identities)
    node.flush()
    assert load_report(run).verdict == f"{verdict}-bound"
