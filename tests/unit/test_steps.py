"""The step tracker, on a clock that the test moves."""

import json
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from gpuflow.probes.core import edges, safety
from gpuflow.probes.core.budget import chosen_in
from gpuflow.probes.core.edges import Edges
from gpuflow.probes.core.interfaces import LoaderState
from gpuflow.probes.core.recorder import Recorder
from gpuflow.probes.core.steps import StepTracker
from gpuflow.record import environment, schema
from gpuflow.record.reader import dtype_of
from gpuflow.record.schema import Phase, StepFlag, StepKind


class Optimizer:
    pass


class Job:
    """Plays the framework. Each action takes the seconds that it is given."""

    def __init__(self, folder):
        self.now, self.grad, self.steps_told = 100.0, True, 0
        self.changed = False
        self.recorder, self.edges = Recorder({environment.RUN: str(folder)}), Edges(lambda: self.now)
        self.tracker = StepTracker(self.recorder, self, self.edges)
        self.tracker.adopt_thread()
        self.note, self.tell, self.cutter = self.edges.note, self.edges.tell, self.tracker.cutter
        self.loader, self.other_loader, self.optimizer = LoaderState(0), LoaderState(1), Optimizer()

    def step_ended(self, now, detailed):
        self.steps_told += 1

    def weights_changed(self):
        changed, self.changed = self.changed, False
        return changed

    def ignore(self, *_):
        pass

    in_autograd = first_activity = saw_optimizer = choose_probes = ignore

    def fetch(self, seconds, loader=None, exhausted=False, inside=lambda: None):
        self.note(edges.FETCH if self.grad else edges.FETCH_WITHOUT_GRAD, loader or self.loader)
        self.now += seconds
        inside()
        self.note(edges.EXHAUSTED if exhausted else edges.FETCHED, loader or self.loader)

    def backward(self, seconds, inside=lambda: None):
        self.note(edges.BACKWARD)
        self.now += seconds
        inside()
        self.note(edges.BACKWARD_END)

    def update(self, seconds, optimizer=None, inside=lambda: None):
        self.note(edges.UPDATE)
        self.now += seconds
        inside()
        self.note(edges.UPDATE_END, weakref.ref(optimizer or self.optimizer))

    def train(self, steps, unit=1.0):
        for _ in range(steps):
            self.fetch(3 * unit), self.backward(2 * unit), self.update(unit)

    def table(self, table=schema.STEPS):
        self.tracker.read()
        self.recorder.writer.flush()
        return np.fromfile(f"{self.recorder.writer.folder}/{table.file}", dtype_of(table))

    def steps(self, *columns):
        return self.table()[list(columns)].tolist()


@pytest.fixture
def job(tmp_path):
    safety.failed.clear()
    yield Job(tmp_path)
    assert not safety.failed


def steps_of_another_thread(job, pool, optimizers):
    """Runs a step with each optimizer there, and returns how many of the updates were timed."""

    def step(optimizer):
        job.backward(0), job.update(0, optimizer)
        return job.tracker.thread == threading.get_ident()

    return sum(pool.map(step, optimizers))


def steps_of_guests(job):
    job.tracker.other_loops.write(job.recorder.writer)
    job.recorder.writer.flush()
    return json.loads(Path(job.recorder.writer.folder, schema.EVENTS).read_text().splitlines()[-1])["steps"]


@pytest.mark.parametrize("others", [1, 30])
def test_no_thread_takes_the_place_of_one_that_is_in_its_update(others, job):
    with ThreadPoolExecutor(1) as pool:
        job.backward(1)
        job.update(1, inside=lambda: steps_of_another_thread(job, pool, [Optimizer()] * others))
    assert (job.cutter.training_steps, steps_of_guests(job)) == (2, others)  # the first ended with its backward pass


def test_a_thread_takes_the_place_of_one_whose_update_raised_an_error(job):
    job.train(3, unit=0.01)
    job.fetch(0.03), job.backward(0.02), job.note(edges.UPDATE)
    with ThreadPoolExecutor(1) as pool:
        assert steps_of_another_thread(job, pool, [optimizer := Optimizer()] * 20) == 0
        job.now += 60
        assert steps_of_another_thread(job, pool, [optimizer] * 20) == 20


@pytest.mark.parametrize(("order", "steps"), [("aaabbbccc", 9), ("ababab", 3)])
def test_a_guest_counts_the_steps_of_each_new_optimizer_but_not_of_a_second_one(order, steps, job):
    optimizers = {name: Optimizer() for name in order}
    job.train(3)
    with ThreadPoolExecutor(1) as pool:
        job.fetch(1), job.backward(1)
        steps_of_another_thread(job, pool, map(optimizers.get, order))
    assert steps_of_guests(job) == steps


def loop_of_a_thread(job, steps, passes, with_loader, watched):
    """It pauses wherever Python may turn to another thread."""
    optimizer = Optimizer()
    for _ in range(steps):
        for _ in range(passes):
            if with_loader and job.tracker.thread == threading.get_ident():
                yield job.note(edges.FETCH, job.loader)
                yield job.note(edges.FETCHED, job.loader)
            yield job.note(edges.BACKWARD)
            yield job.note(edges.BACKWARD_END)
        yield job.note(edges.UPDATE)
        job.changed |= watched
        yield job.note(edges.UPDATE_END, weakref.ref(optimizer))


@pytest.mark.parametrize("with_loader", [True, False])
@pytest.mark.parametrize("passes", [1, 3])
@pytest.mark.parametrize("threads", [2, 3])
def test_each_update_counts_once_however_threads_take_turns(threads, passes, with_loader, tmp_path_factory):
    wrong = {}
    for seed in range(70):
        job, draw = Job(tmp_path_factory.mktemp("run")), random.Random(seed)
        steps, stays = draw.choice([2, 12]), draw.choice([0.3, 0.7, 0.97])
        loops = {
            ThreadPoolExecutor(1): loop_of_a_thread(job, steps, passes, with_loader, draw.random() < 0.7)
            for _ in range(threads)
        }
        running = None
        while loops:
            running = running if running in loops and draw.random() < stays else draw.choice(list(loops))
            job.now += 2**-10
            if running.submit(next, loops[running], "ended").result() == "ended":
                del loops[running]
                running.shutdown()
        counted = (job.table()["kind"] == StepKind.OPTIMIZER).sum() + job.tracker.other_loops._steps
        if counted != threads * steps:
            wrong[seed] = int(counted) - threads * steps
    assert not wrong


def test_every_step_has_the_same_times_whether_or_not_it_is_detailed(job):
    job.train(3000, unit=2**-10)
    assert set(job.steps("duration", "data", "backward", "optimizer")) == {(6 / 1024, 3 / 1024, 2 / 1024, 1 / 1024)}
    assert job.table()["step"].tolist() == list(range(3000))
    assert 0 < (job.table()["flags"][1000:] & StepFlag.DETAILED).mean() < 0.3
    assert job.steps_told < 2000


def test_a_detailed_step_marks_each_phase(job):
    job.train(2)
    marks = job.table(schema.MARKS)
    between = Phase.BETWEEN
    phases = [between, Phase.FETCH, between, Phase.BACKWARD, between, Phase.OPTIMIZER, between, Phase.END]
    assert marks[marks["step"] == 1][["phase", "at"]].tolist() == list(zip(phases, [0, 0, 3, 3, 5, 5, 6, 6]))


def test_accumulated_batches_are_one_step(job):
    for _ in range(5):
        for _ in range(4):
            job.fetch(1), job.backward(1)
        job.update(1)
    assert job.steps("kind", "fetches", "duration")[-4:] == [(StepKind.OPTIMIZER, 4, 9)] * 4


@pytest.mark.parametrize("batches", [3, 200])
def test_any_number_of_accumulated_batches_is_one_step_after_the_first(job, batches):
    for _ in range(4):
        for _ in range(batches):
            job.fetch(1), job.backward(1)
        job.update(1)
    assert job.steps("kind", "fetches")[batches:] == [(StepKind.OPTIMIZER, batches)] * 3


def test_an_update_that_no_hook_sees_shows_in_the_weights(job):
    for batch in range(1, 13):
        job.fetch(1), job.backward(1)
        job.changed = batch % 4 == 0
    job.fetch(1, exhausted=True)
    assert [fetches for kind, fetches in job.steps("kind", "fetches") if kind == StepKind.OPTIMIZER] == [1, 4, 4]


def test_forward_passes_in_evaluation_mode_are_evaluation(job):
    for _ in range(5):
        job.backward(1), job.update(1)
    assert job.tell(edges.EVALUATION_SIGN, None)
    job.tell(edges.RAN_WITHOUT_GRAD), job.tell(edges.RAN_WITHOUT_GRAD), job.tell(edges.TRAINING_MODE)
    job.backward(1), job.update(1)
    assert job.table()["kind"][-4:].tolist() == [StepKind.OPTIMIZER, *[StepKind.FORWARD] * 2, StepKind.OPTIMIZER]


def test_a_sign_of_evaluation_is_ignored_if_it_comes_in_every_step_or_nothing_follows_it(job):
    heeded = {"each step": 0, "now and then": 0}
    for step in range(100):
        job.backward(1), job.update(1)
        for site in list(heeded)[: 1 + (step % 10 == 9)]:
            heeded[site] += job.tell(edges.EVALUATION_SIGN, site)
    assert heeded == {"each step": 0, "now and then": 3}


def test_one_long_step_does_not_put_off_noticing_a_hang(job):
    job.train(5), job.train(1, unit=1000), job.train(5)
    assert job.tracker.longest_steps == [6, 6000]


def test_evaluation_has_a_step_for_each_batch(job):
    job.train(2)
    job.grad = False
    for _ in range(3):
        job.fetch(5, job.other_loader)
    job.fetch(1, job.other_loader, exhausted=True)
    job.grad = True
    job.train(1)
    evaluation = [(StepKind.LOADER, 1, 1)] * 3 + [(StepKind.LOADER, 1, 0)]
    assert job.steps("kind", "loader", "fetches")[2:] == [*evaluation, (StepKind.OPTIMIZER, 0, 1)]


def test_two_optimizers_make_one_step(job):
    second = Optimizer()
    for _ in range(6):
        job.fetch(1), job.backward(1), job.update(1), job.backward(1), job.update(1, second)
    assert job.steps("optimizer")[1:] == [(2,)] * 5


def test_a_closures_backward_is_not_the_optimizers_time(job):
    job.train(1)
    job.update(1, inside=lambda: job.backward(4))
    assert job.steps("backward", "optimizer")[-1] == (4, 1)


def test_updates_inside_backward_end_the_step_once_after_it(job):
    for _ in range(3):
        job.backward(2, inside=lambda: [job.update(0, Optimizer()) for _ in range(5)])
    assert job.steps("kind", "backward") == [(StepKind.OPTIMIZER, 2)] * 3


def test_a_skipped_update_still_ends_its_step(job):
    job.train(1), job.note(edges.SCALER_DECIDED)
    job.fetch(1), job.backward(1), job.note(edges.SCALER_DECIDED)
    assert (job.table()["flags"] & StepFlag.SKIPPED).tolist() == [0, StepFlag.SKIPPED]


def test_each_loader_of_a_step_has_its_own_wait(job):
    job.fetch(1), job.fetch(4, job.other_loader), job.backward(1), job.update(1)
    assert job.steps("data", "loader") == [(5, 1)]
    assert job.table(schema.SIDE_FETCHES)[["data", "loader"]].tolist() == [(1, 0)]


def test_a_captured_update_counts_when_its_graph_is_replayed(job):
    job.tracker.capture_begins()
    job.backward(1)
    job.update(1)
    trains = job.tracker.capture_ends()
    for _ in range(3):
        job.tell(edges.REPLAYED, trains)
    assert job.steps("kind") == [(StepKind.OPTIMIZER,)] * 3


def test_a_forward_pass_ends_a_step_only_where_nothing_else_does(job):
    job.tell(edges.INFERRED), job.backward(1), job.tell(edges.INFERRED)
    assert job.steps("kind") == [(StepKind.FORWARD,), (StepKind.BACKWARD,)]


@pytest.mark.parametrize("with_loader", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_edges_that_gather_give_the_rows_that_hearing_each_gives(tmp_path_factory, seed, with_loader):
    tables, heard, unit, second = [], [], 2**-13, Optimizer()
    for hears_each in (True, False):
        job, draw = Job(tmp_path_factory.mktemp("run")), random.Random(seed)
        job.tracker._cpu_clock, job.tracker.tells_every_step, hear = None, hears_each, job.edges.hear
        job.edges.hear = lambda *edge, hear=hear, each=hears_each: heard.append(each) or hear(*edge)
        usual = [lambda job=job: job.fetch(unit)][:with_loader]
        usual += [lambda job=job: job.backward(2 * unit), lambda job=job: job.update(unit)]
        unusual = [
            *usual,
            lambda job=job: job.note(edges.SCALER_DECIDED),
            lambda job=job: job.fetch(50 * unit, job.other_loader),
            lambda job=job: job.fetch(unit, exhausted=True),
            lambda job=job: job.fetch(unit, inside=lambda: job.fetch(unit, job.other_loader)),
            lambda job=job: job.update(unit, second),
            lambda job=job: job.update(unit, inside=lambda: job.backward(unit)),
            lambda job=job: job.backward(unit, inside=lambda: job.update(unit)),
            lambda job=job: job.tell(edges.REPLAYED, True),
        ]
        for action in usual * 3000:
            job.now += unit
            (draw.choice(unusual) if draw.random() < 0.05 else action)()
        # Which steps are detailed may differ where something unusual ends one.
        rows = job.table()
        rows["flags"] &= ~np.uint8(StepFlag.DETAILED)
        tables.append(
            (rows.tolist(), with_loader and job.table(schema.SIDE_FETCHES).tolist(), job.cutter.backwards_ended)
        )
    assert tables[0] == tables[1]
    assert heard.count(True) - heard.count(False) > 3000


def test_a_job_whose_edges_gather_has_the_detailed_steps_of_one_that_hears_each(tmp_path_factory):
    detailed = []
    for hears_each in (True, False):
        job = Job(tmp_path_factory.mktemp("run"))
        job.tracker.tells_every_step = hears_each
        for _ in range(2000):
            job.fetch(2**-12), job.backward(2**-12), job.train(1, unit=2**-12)
        detailed.append((job.table()["flags"] & StepFlag.DETAILED).tolist())
    assert detailed[0] == detailed[1]


def test_the_steps_before_a_hang_are_written_by_another_thread(job):
    job.train(500, unit=2**-14), job.fetch(0), job.backward(0)
    job.now += 1
    with ThreadPoolExecutor(1) as pool:
        pool.submit(job.tracker.read_if_stalled).result()
    assert (job.cutter.steps, job.cutter.backwards_ended) == (500, 501)


def test_an_internal_that_is_missing_turns_off_one_probe_and_raises_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(Job, "in_autograd", lambda self: self.no_such_internal)
    monkeypatch.setattr(safety, "failed", set())
    job = Job(tmp_path)
    job.train(2)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(job.backward, 1).result()
    assert (safety.failed, job.cutter.backwards_ended) == ({"autograd thread"}, 3)


def test_ranks_with_other_rates_share_their_detailed_steps():
    rare, frequent = ({chosen_in(block, level) for block in range(4096 >> level)} for level in (6, 3))
    assert rare < frequent
    assert len({step % 8 for step in rare}) == 8  # so that no period of the job's is always missed
