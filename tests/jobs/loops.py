"""Training loops of unusual shapes: loops.py SHAPE [starved]. Each takes STEPS steps."""

import itertools
import os
import queue
import sys
import threading
import time

import torch
import torch.distributed as dist
from harness import Model, on_gpu, update
from torch import nn
from torch.utils.data import DataLoader, Dataset

STARVED = "starved" in sys.argv
STEPS, BATCH, MS = 24, 4, 15 if STARVED else 40


class Rows(Dataset):
    def __init__(self, batches=STEPS, slow=STARVED):
        self.size, self.slow = batches * BATCH, slow

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.slow:
            time.sleep(0.02)
        return torch.zeros(8)


def train(batches):
    model, optimizer = on_gpu(Model(MS))
    for x in batches:
        update(model, optimizer, x.cuda())


class Repeat:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class EndlessLoader(DataLoader):
    """Starts its workers once, in the constructor, and counts out epochs by its length."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        object.__setattr__(self, "batch_sampler", Repeat(self.batch_sampler))
        self.iterator = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        for _ in range(len(self)):
            yield next(self.iterator)


def endless():
    loader = EndlessLoader(Rows(STEPS // 4), BATCH, num_workers=1)
    train(x for _ in range(4) for x in loader)


def background_thread():
    ready = queue.Queue(2)

    def produce():
        for batch in DataLoader(Rows(), BATCH):
            ready.put(batch)
        ready.put(None)

    threading.Thread(target=produce, daemon=True).start()
    train(iter(ready.get, None))


def no_loader():
    rows = Rows()
    train(torch.stack([rows[index] for index in range(BATCH)]) for _ in range(STEPS))


def wrapped_generator():
    import gpuflow

    rows = Rows()
    train(gpuflow.instrument(torch.stack([rows[index] for index in range(BATCH)]) for _ in range(STEPS)))


@torch.no_grad()
def inference():
    model = Model(3 * MS).cuda().eval()
    for x in DataLoader(Rows(), BATCH):
        model(x.cuda())


@torch.inference_mode()
def inference_without_loader():
    model, rows = Model(3 * MS).cuda().eval(), Rows()
    for _ in range(STEPS):
        model(torch.stack([rows[index] for index in range(BATCH)]).cuda())


def two_optimizers():
    critic, generator = on_gpu(Model(MS / 2)), on_gpu(Model(MS / 2))
    for x in DataLoader(Rows(), BATCH):
        update(*critic, x.cuda())
        update(*generator, x.cuda())


def accumulation():
    model, optimizer = on_gpu(Model(MS / 2))
    for step, x in enumerate(DataLoader(Rows(2 * STEPS), BATCH)):
        model(x.cuda()).sum().backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()


def manual_update():
    model = Model(MS).cuda()
    for x in DataLoader(Rows(), BATCH):
        model(x.cuda()).sum().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= parameter.grad


def validation():
    model, optimizer = on_gpu(Model(MS))
    training, held_out = DataLoader(Rows(STEPS // 4, slow=False), BATCH), DataLoader(Rows(5), BATCH)
    for _ in range(4):
        for x in training:
            update(model, optimizer, x.cuda())
        with torch.no_grad():
            for x in held_out:
                model(x.cuda())


def cuda_graph():
    model, optimizer = on_gpu(Model(MS))
    batches, static, graph = iter(DataLoader(Rows(), BATCH)), torch.zeros(BATCH, 8).cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        for x in itertools.islice(batches, 3):
            update(model, optimizer, static.copy_(x))
    with torch.cuda.graph(graph):
        update(model, optimizer, static)
    for x in batches:
        static.copy_(x)
        graph.replay()


def stateful_loader():
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(Rows(), BATCH, num_workers=1)
    train(loader)
    assert loader.state_dict()


class Images(Rows):
    def __getitem__(self, index):
        return super().__getitem__(index).to(torch.uint8).numpy().repeat(24).reshape(3, 8, 8), 0


def timm_prefetcher():
    from timm.data.loader import PrefetchLoader, fast_collate

    train(x for x, _ in PrefetchLoader(DataLoader(Images(), BATCH, collate_fn=fast_collate, pin_memory=True)))


def timm_multi_epoch():
    from timm.data.loader import MultiEpochsDataLoader

    loader = MultiEpochsDataLoader(Rows(STEPS // 4), BATCH, num_workers=1)
    train(x for _ in range(4) for x in loader)


def trainer():
    import transformers

    class Scored(Model):
        def forward(self, x):
            return {"loss": super().forward(x).sum()}

    arguments = transformers.TrainingArguments(
        "out", max_steps=STEPS, per_device_train_batch_size=BATCH, gradient_accumulation_steps=2, save_strategy="no",
        report_to=[], disable_tqdm=True, remove_unused_columns=False,
    )  # fmt: skip
    transformers.Trainer(Scored(MS), arguments, lambda rows: {"x": torch.stack(rows)}, Rows(2 * STEPS)).train()


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(), Model(MS)
    loader = DataLoader(Rows(STEPS * accelerator.num_processes), BATCH)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
    for x in loader:
        accelerator.backward(model(x).sum())
        optimizer.step()
        optimizer.zero_grad()


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model(MS if STARVED else 4 * MS)

        def training_step(self, x):
            return self.model(x).sum()

        def validation_step(self, x):
            self.model(x)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    # Over NCCL, Lightning's set-up adds up sizes on the device, where the simulator computes nothing.
    strategy = lightning.pytorch.strategies.DDPStrategy(process_group_backend="gloo")
    fitting = lightning.Trainer(max_epochs=1, devices=2, strategy=strategy, **quiet)
    fitting.fit(Module(), DataLoader(Rows(2 * STEPS), BATCH), DataLoader(Rows(4, slow=False), BATCH))


def one_slow_rank():
    """Only rank 1 is starved, so rank 0 waits for it."""
    return DataLoader(Rows(slow=STARVED and dist.get_rank() == 1), BATCH)


def spawned_rank(rank, store):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", init_method=f"file://{store}", rank=rank, world_size=2)
    train(one_slow_rank())
    torch.cuda.synchronize()
    dist.destroy_process_group()


def spawn():
    torch.multiprocessing.spawn(spawned_rank, args=(os.path.abspath("store"),), nprocs=2)


def train_sharded(shard):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    ms = MS if STARVED else 2 * MS  # sharding's own Python must stay a small part of a healthy step
    model = shard(nn.Sequential(Model(ms), Model(ms)).cuda())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in one_slow_rank():
        update(model, optimizer, x.cuda())


def fsdp():
    from torch.distributed.fsdp import FullyShardedDataParallel, wrap

    train_sharded(lambda model: FullyShardedDataParallel(model, auto_wrap_policy=wrap.ModuleWrapPolicy({Model})))


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    def shard(model):
        for part in (*model, model):
            fully_shard(part)
        return model

    train_sharded(shard)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    if dist.is_initialized():
        dist.destroy_process_group()
