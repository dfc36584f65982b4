"""Ordinary loops on platforms that mislead a profiler. The simulator's README explains each variable."""

import time

import torch
from harness import Model, Samples, case, main, on_gpu, train, update
from torch.utils.data import DataLoader

ONE_QUEUE = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}


def slow_read(index):
    time.sleep(0.014)
    return torch.zeros(1, 8)


def waits_for_data(fixed, steps=120):
    """The GPU still works on the last step when the next begins."""
    train(DataLoader(Samples(steps, slow_read), None, num_workers=2 * fixed), ms=8, non_blocking=True)


@case(verdict="data-bound", env={"SIMGPU_BUFFERED_EVENTS": "1"})
def events_wait_in_a_buffer(fixed):
    waits_for_data(fixed)


@case(verdict="data-bound", env=ONE_QUEUE | {"SIMGPU_CLOCK_DRIFT_PPM": "100"})
def one_queue_and_a_fast_clock(fixed):
    waits_for_data(fixed, 200)


@case(verdict="compute-bound", healthy=True, env=ONE_QUEUE | {"SIMGPU_CLOCK_DRIFT_PPM": "-3000"})
def one_queue_that_never_drains(fixed):
    model, optimizer = on_gpu(Model(20))
    x = torch.zeros(8, 8, device="cuda")
    torch.cuda._sleep(400_000_000)
    for _ in DataLoader(Samples(200, slow_read), None):
        update(model, optimizer, x)


@case(verdict="data-bound", env={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, gpu_used=True)
def allocator_without_a_cache(fixed):
    waits_for_data(fixed)


def decode(index):
    sum(number * number for number in range(90_000))  # a fixed amount of work, since the CPU clock is no use here
    return torch.zeros(1, 8)


@case(verdict="data-bound", cores=2, most_workers=3, least_cpu_share=0.8, env={"SIMGPU_COARSE_CPU_CLOCK": "1"})
def cpu_clock_in_ticks(fixed):
    train(DataLoader(Samples(500, decode), None, num_workers=2 * fixed), ms=0.5)


@case(
    verdict="host-bound",
    neighbour_gib=1,
    env={"NEIGHBOUR_COMPUTES": "1", "NEIGHBOUR_KERNEL_MS": "0.3", "SIMGPU_OTHER_CONTAINER": "1"},
)
def neighbour_in_another_container(fixed):
    train(DataLoader(Samples(1200), 8), ms=3, after=lambda step, loss: fixed or time.sleep(0.03))


@case(verdict="compute-bound", healthy=True, env={"SIMGPU_NVML_CLOCK_REASONS": "4"})
def at_its_normal_power_cap(fixed):
    train(DataLoader(Samples(800), 8), ms=25)


@case(verdict="transfer-bound", not_cause=["slow-link"], env={"SIMGPU_NVML_PCIE_WIDTH": "8", "SIMGPU_PINNED_GBPS": "6"})
def healthy_card_in_an_x8_slot(fixed):
    batch = torch.zeros(64, 3, 224, 224, dtype=torch.uint8 if fixed else torch.float32).pin_memory()
    model, optimizer = on_gpu(Model(2))
    for _ in range(300):
        update(model, optimizer, batch.cuda(non_blocking=True))


@case(gpu_used=True, not_cause=["slow-link"], env={"SIMGPU_NVML_PCIE_GENERATION": "5", "SIMGPU_PINNED_GBPS": "45"})
def megabyte_copies_on_a_fast_link(fixed):
    pieces = torch.zeros(1 if fixed else 48, 48 if fixed else 1, 1 << 18).pin_memory()
    model, optimizer = on_gpu(Model(0.3))
    for _ in range(500):
        update(model, optimizer, [piece.cuda() for piece in pieces][-1])


@case(memory="spilled-to-host", env={"SIMGPU_SPILL_GIB": "16"})
def more_than_the_card_holds(fixed):
    held = torch.empty((4 if fixed else 9) << 30, dtype=torch.uint8, device="cuda")
    train(DataLoader(Samples(400), 8), ms=4, after=lambda step, loss: held)


if __name__ == "__main__":
    main()
