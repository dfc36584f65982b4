"""Loops whose time is easily charged to the wrong rank, line, class or card. The labels are model-written."""

import os
import queue
import signal
import threading
import time

import torch
import torch.distributed as dist
from harness import Model, Samples, burn, case, main, on_gpu, train, update
from torch import nn
from torch.utils.data import DataLoader

LOADER_ADVICE = ["num_workers", "pin_memory", "persistent_workers", "prefetch_factor"]
ONE_RANK_IS_LATE = {"verdict": "host-bound", "culprit": "upload_checkpoint", "not_cause": ["uneven-work"], "gpus": 2}


def upload_checkpoint():
    time.sleep(2)


def pause_now_and_then(late_rank, fixed, barrier=False):
    model, optimizer = on_gpu(Model(12))
    for step, x in enumerate(DataLoader(Samples(8 * 240), 8)):
        update(model, optimizer, x.cuda())
        if step % 80 == 40 and dist.get_rank() == late_rank and not fixed:
            upload_checkpoint()
        if step % 80 == 40 and barrier:
            dist.barrier()


@case(rank=1, share=["host", 0.62, 0.72], **ONE_RANK_IS_LATE)
def one_rank_pauses_now_and_then(fixed):
    pause_now_and_then(1, fixed)


@case(rank=0, share=["host", 0.62, 0.72], **ONE_RANK_IS_LATE)
def the_others_wait_at_a_barrier(fixed):
    pause_now_and_then(0, fixed, barrier=True)


@case(rank=1, share=["host", 0.62, 0.72], env={"SIMGPU_NVML_NO_DRIVER": "1"}, **ONE_RANK_IS_LATE)
def one_rank_pauses_without_nvml(fixed):
    pause_now_and_then(1, fixed)


def upload_samples():
    time.sleep(0.3)


def flush_logs():
    time.sleep(0.3)


@case(verdict="host-bound", rank=[None], share=["host", 0.45, 0.55], lines={"upload_samples": 0.5, "flush_logs": 0.5},
      not_cause=["gradient-sync", "uneven-work"], gpus=2)  # fmt: skip
def ranks_stall_in_turn(fixed):
    model, optimizer = on_gpu(Model(30))
    for step, x in enumerate(DataLoader(Samples(8 * 120), 8)):
        loss = update(model, optimizer, x.cuda()).detach()
        if step % 20 == 5 + 10 * dist.get_rank() and not fixed:
            (upload_samples, flush_logs)[dist.get_rank()]()
        dist.all_reduce(loss)
        loss.item()


@case(verdict="host-bound", cause="recompilation", never=LOADER_ADVICE, whole=True)
def scheduler_recompiles_the_step(fixed, **loader):
    """Each new float learning rate recompiles the optimizer's step, until the compiler gives up."""
    model = nn.Sequential(Model(10), nn.Linear(8, 8)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(1e-3) if fixed else 1e-3)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 1000)

    @torch.compile(backend="aot_eager")
    def apply_gradients():
        optimizer.step()

    for x in DataLoader(Samples(8 * 120), 8, **loader):
        optimizer.zero_grad()
        model(x.cuda()).sum().backward()
        apply_gradients()
        scheduler.step()


class GradientWatcher:
    def __init__(self, model, every):
        self.every, self.calls, self.histograms = every, {}, {}
        for name, weight in model.named_parameters():
            weight.register_hook(lambda gradient, name=name: self.on_gradient(name, gradient))

    def histogram(self, gradient):
        values = gradient.flatten().cpu().double()
        return values[values.isfinite()].clamp(-1, 1).histc(64, -1, 1).tolist()

    def on_gradient(self, name, gradient):
        self.calls[name] = self.calls.get(name, 0) + 1
        if self.calls[name] % self.every == 0:
            self.histograms[name] = self.histogram(gradient)


@case(verdict="host-bound", rank=0, culprit=["histogram", "on_gradient"], gpus=2, never=LOADER_ADVICE)
def rank_zero_watches_gradients(fixed, **loader):
    model, optimizer = on_gpu(nn.Sequential(Model(24), nn.Linear(8, 2048), *(nn.Linear(2048, 2048) for _ in range(6))))
    if dist.get_rank() == 0 and not fixed:
        GradientWatcher(model, every=10)
    for x in DataLoader(Samples(8 * 60), 8, **loader):
        update(model, optimizer, x.cuda())


class Recurrent(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.head, self.length = nn.Linear(8, 8), length

    def unroll(self, state):
        for _ in range(self.length):
            state = torch.tanh(state * 0.9 + state.sin())
        return state

    def forward(self, x):
        return self.unroll(self.head(x))


@case(verdict="host-bound", cause="kernel-launch", line="unroll")
def python_loop_in_the_model(fixed, **loader):
    model, optimizer = on_gpu(Recurrent(5 if fixed else 100))
    for x in DataLoader(Samples(8 * 250), 8, **loader):
        update(model, optimizer, x.cuda())


def decode_video():
    time.sleep(0.005)


def decode_audio():
    time.sleep(0.005)


@case(verdict="data-bound", lines={"decode_video": 0.5, "decode_audio": 0.5})
def one_decoder_after_another(fixed, **loader):
    def load(index):
        decode_video() if index < 2000 else decode_audio()
        return torch.zeros(8)

    train(DataLoader(Samples(4000, load), 8, **{"num_workers": 8 if fixed else 1, **loader}), ms=4)


def reshuffle(batch):
    burn(15)
    return batch


@case(verdict="data-bound", culprit="reshuffle", never=LOADER_ADVICE)
def a_pipeline_behind_the_loader(fixed):
    def pipeline(loader):
        for batch in loader:
            yield batch if fixed else reshuffle(batch)

    model, optimizer = on_gpu(Model(6))
    for x in pipeline(DataLoader(Samples(8 * 200), 8, num_workers=1)):
        update(model, optimizer, x.cuda()).item()


@case(verdict="data-bound", line="an_iterator_in_native_code")
def an_iterator_in_native_code(fixed):
    model, optimizer = on_gpu(Model(6))
    batches, x = map(time.sleep, [0 if fixed else 0.015] * 200), torch.zeros(8, 8, device="cuda")
    for _ in batches:
        update(model, optimizer, x).item()


def start_feeding(make, count):
    ready = queue.Queue(4)
    threading.Thread(target=lambda: [ready.put(make()) for _ in range(count)], daemon=True).start()
    return ready


def download():
    time.sleep(0.02)
    return torch.zeros(8, 8)


@case(verdict="data-bound", line="download")
def a_polled_queue(fixed):
    model, optimizer = on_gpu(Model(6))
    ready = start_feeding((lambda: torch.zeros(8, 8)) if fixed else download, 200)
    for _ in range(200):
        while ready.empty():
            time.sleep(0.001)
        update(model, optimizer, ready.get().cuda())


def parse_records():
    sum(number * number for number in range(400_000))
    return torch.zeros(8, 8)


@case(verdict=["data-bound", "host-bound"], line="parse_records", cores=2)
def a_prefetch_thread_that_holds_the_gil(fixed):
    model, optimizer = on_gpu(Model(6))
    ready = start_feeding((lambda: torch.zeros(8, 8)) if fixed else parse_records, 150)
    for _ in range(150):
        update(model, optimizer, ready.get().cuda())


def move_targets(targets, non_blocking):
    for target in targets:
        for value in target.values():
            value.to("cuda", non_blocking=non_blocking)


def copy_each_target(count, non_blocking):
    targets = [{"boxes": torch.zeros(5, 4), "labels": torch.zeros(5)} for _ in range(count)]
    if non_blocking:
        targets = [{key: value.pin_memory() for key, value in one.items()} for one in targets]
    train(DataLoader(Samples(8 * 700), 8), ms=0.5, after=lambda step, loss: move_targets(targets, non_blocking))


@case(verdict=["transfer-bound", "host-bound"], culprit="move_targets")
def hundreds_of_tiny_copies(fixed):
    copy_each_target(1 if fixed else 150, False)


@case(verdict=["transfer-bound", "host-bound"], culprit="move_targets")
def hundreds_of_tiny_copies_that_do_not_block(fixed):
    copy_each_target(1 if fixed else 200, True)


class OnItsOwnGpu(Model):
    def forward(self, x):
        with torch.cuda.device(self.head.weight.device):
            return super().forward(x.cuda())


@case(verdict="compute-bound", cause="idle-gpu", devices=2, cards=True, no_gain=True)
def layers_spread_over_two_gpus(fixed):
    model = nn.Sequential(OnItsOwnGpu(15).to("cuda:0"), OnItsOwnGpu(25).to("cuda:0" if fixed else "cuda:1"))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in DataLoader(Samples(100)):
        update(model, optimizer, x).item()


@case(verdict="compute-bound", cause="idle-gpu", says=["given 3 GPUs, and never used 2"], devices=4, no_gain=True,
      env={"CUDA_VISIBLE_DEVICES": "1,2,3"})  # fmt: skip
def given_three_gpus_and_uses_one(fixed):
    train(DataLoader(Samples(800), 8), ms=25)


def write_report():
    time.sleep(5)


@case(verdict="compute-bound", cause="idle-gpu", line="write_report")
def holds_the_gpu_after_training(fixed):
    train(DataLoader(Samples(800), 8), ms=25)
    if not fixed:
        write_report()


@case(verdict="host-bound", neighbour_gib=1, unexplained=0.1,
      env={"NEIGHBOUR_COMPUTES": "1", "NEIGHBOUR_KERNEL_MS": "0.3", "NEIGHBOUR_WAITS": "3"})  # fmt: skip
def neighbour_that_begins_later(fixed):
    train(DataLoader(Samples(8 * 300), 8), ms=3, after=lambda step, loss: fixed or time.sleep(0.03))


@case(verdict="data-bound", headline=["Other programs take"], cores=2, busy_loops=3, no_gain=True)
def other_programs_take_the_cores(fixed):
    train(DataLoader(Samples(8 * 150, lambda index: burn(2) or torch.zeros(8)), 8), ms=5)


def parse_label(index):
    return {number: torch.zeros(8) for number in range(400)}[index]


@case(headline=["The job died of KeyError in parse_label"], dies=True)
def a_worker_raises(fixed):
    train(DataLoader(Samples(400 if fixed else 800, parse_label), 8, num_workers=1), ms=25)


@case(memory="leak", headline=["The job was killed by SIGKILL. RAM had grown: in a worker by"], dies=True)
def killed_while_workers_copy_pages(fixed):
    """Reading a Python object changes its reference count, so a forked worker copies the page that holds it."""
    records = [bytes(2000) + bytes([index % 256]) for index in range(300_000)]

    def load(index):
        return torch.zeros(8) + sum(map(len, [] if fixed else records[index * 250 : index * 250 + 250]))

    train(DataLoader(Samples(1200, load), 8, num_workers=1, persistent_workers=True), ms=40,
          after=lambda step, loss: step == 140 and not fixed and os.kill(os.getpid(), signal.SIGKILL))  # fmt: skip


if __name__ == "__main__":
    main()
