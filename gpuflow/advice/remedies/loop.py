"""The remedies for copies, for the training loop's own code, and for the time around it."""

from __future__ import annotations

from gpuflow.advice.remedies.base import Effect, Remedy, Safe
from gpuflow.analysis import premises as p
from gpuflow.analysis.causes import efficiency, gpus, host, outside, sources, traced, transfer
from gpuflow.analysis.diagnosis import Knob

_FRAMEWORKS_WITH_LOOPS = ("transformers", "lightning", "keras", "ultralytics")
_SLOW_LOOP, _SLOW_CODE = ("slow-host-code", "host-sync", "garbage-collection"), ("slow-host-code",)
_ITSELF = "That time goes in the loop of {framework} itself, which you cannot edit. "
_OF_THE_BATCH = (transfer.PageableCopy,)
REMEDIES = [
    Remedy(
        "larger-batch",
        ("kernel-launch", "small-batch", "slow-host-code", "slow-getitem"),
        "Use a larger batch: {batch}.",
        (p.batch_can_grow,),
        effects=(
            Effect("A larger batch changes training, and may need another learning rate.", p.trains, True),
            Effect(
                "If the job sets a number of steps, or how often an agent trains, lower that by the same factor. "
                "Otherwise the job takes longer.",
                p.trains_without_epochs,
                True,
            ),
            Effect("A larger batch needs more memory. `gpuflow fit -- COMMAND` finds the largest that fits.", p.on_gpu),
        ),
        about=(host.KernelLaunch, host.SlowCode, traced.ShortKernels, efficiency.SmallBatch, sources.SlowSource),
        knobs=(Knob.BATCH,),
        needs_knob=True,
        gains=True,
    ),
    Remedy(
        "return-cpu-tensors",
        ("pageable-copy",),
        "Return CPU tensors from the loader, let it pin them, and copy each batch in the loop.",
        (p.fact("loader", "returns GPU tensors"),),
        about=_OF_THE_BATCH,
        gains=True,
    ),
    Remedy(
        "copy-before-converting",
        ("pageable-copy",),
        "The loader pins its batches, but this tensor is made afterwards. Copy first and convert on the GPU. A batch "
        "class of your own needs a pin_memory() method.",
        (p.fact("loader", "pins"), p.is_own_code),
        about=_OF_THE_BATCH,
        gains=True,
    ),
    Remedy(
        "pinned-buffer",
        ("pageable-copy",),
        "Keep the data in a pinned buffer (tensor.pin_memory(), once), and copy from that.",
        (p.fact("loader", "none"), p.is_own_code),
        effects=(Effect("Pinned memory cannot be swapped."),),
        about=_OF_THE_BATCH,
        gains=True,
    ),
    Remedy(
        "copy-without-blocking",
        ("pageable-copy",),
        "Pass non_blocking=True to {copy}.",
        (p.fact("blocking"),),
        about=(*_OF_THE_BATCH, outside.Seen),
        texts={
            "transformers": 'Set accelerator_config={{"non_blocking": True}} in TrainingArguments.',
            **dict.fromkeys(("lightning", "keras", "ultralytics")),
        },
    ),
    Remedy(
        "make-it-on-the-gpu",
        ("pageable-copy",),
        "Make that tensor on the GPU (device=x.device). If it is the same in every step, make it once, and keep it "
        "with register_buffer().",
        (p.is_own_code,),
        about=(transfer.MadeOnHost,),
        gains=True,
    ),
    Remedy(
        "copy-ahead",
        ("serial-copy", "small-model"),
        "Copy the next batch on a second CUDA stream while this one computes.",
        (p.fact("outlast_compute", False),),
        effects=(Effect("One more batch is then in GPU memory."),),
        gains=True,
        texts=dict.fromkeys(_FRAMEWORKS_WITH_LOOPS),
    ),
    Remedy(
        "dataset-on-the-gpu",
        ("small-model",),
        "Keep the whole dataset on the GPU, and index it there, without a loader's workers or pinning.",
        (p.dataset_fits_on_the_gpu,),
        (
            Safe(
                p.result_is_the_same_each_time, "Check that loading draws no random numbers, or move those to the GPU."
            ),
        ),
        gains=True,
    ),
    Remedy(
        "keep-the-weights-on-the-gpu",
        ("offloaded-weights",),
        "The weights would fit. Remove the offloading, such as enable_sequential_cpu_offload() or a device_map with "
        '"cpu" in it, and move the model with .to("cuda").',
        (p.fact("fits"),),
        effects=(Effect("Any other model that is offloaded with it must fit too."),),
        gains=True,
    ),
    Remedy(
        "offload-less",
        ("offloaded-weights",),
        "The weights would not fit as they are. Load them in half precision or quantised, so that more of them stay on "
        "the GPU. Or give each call a larger batch, so that one copy serves more samples.",
        (p.fact("fits", False),),
        effects=(Effect("Fewer bits change the model's results.", None, True),),
    ),
    Remedy(
        "check-the-slot",
        ("slow-link",),
        "Check the slot, any riser, and lanes shared with other devices. Run on the GPU's own NUMA node.",
        (p.fact("best"),),
        gains=True,
    ),
    Remedy(
        "copy-once",
        ("many-small-copies",),
        "Stack the pieces on the CPU, and copy once.",
        (p.is_own_code,),
        gains=True,
    ),
    Remedy(
        "reduce-before-copying",
        ("copy-to-host",),
        "If you need only a summary of that tensor, compute it on the GPU, and copy the result alone.",
        (p.is_own_code,),
        gains=True,
    ),
    Remedy(
        "compute-before-copying",
        _SLOW_CODE,
        "This code works on a large tensor that it has copied from the GPU. Do that work on the GPU, and copy only "
        "its result.",
        (p.follows_a_large_download,),
        about=(host.SlowLine,),
        gains=True,
    ),
    Remedy(
        "whole-tensor-operations",
        _SLOW_CODE,
        "This is part of the model's own pass. Use whole-tensor operations in place of Python loops and NumPy. Compute "
        "what is the same in every step once, and keep it with register_buffer().",
        (p.fact("in_model"), p.works_on_arrays),
        about=(host.SlowLine, outside.Seen),
        gains=True,
    ),
    Remedy(
        "tensors-on-the-gpu",
        _SLOW_CODE,
        "Make its tensors on the GPU (device=x.device).",
        (p.fact("in_model"), p.works_on_arrays, p.on_gpu),
        about=(host.SlowLine,),
    ),
    Remedy(
        "do-it-less-often",
        _SLOW_CODE,
        "If that work only logs, saves or scores, do it less often, or in a background thread. If it prepares the "
        "batch, move it to a DataLoader's workers.",
        (p.fact("in_model", False), p.is_own_code),
        (Safe(p.only_reports, "Check that training does not depend on this work before you do it less often."),),
        about=(host.SlowLine, traced.LongGaps, outside.Seen),
        gains=True,
    ),
    Remedy(
        "record-the-line",
        _SLOW_CODE,
        "A trace does not show the exact line. Put `gpuflow run` in front of the command to see it.",
        (p.fact("host_work"),),
        about=(traced.LongGaps,),
    ),
    Remedy(
        "read-values-later",
        ("host-sync",),
        "Keep the values on the GPU, and read them every so many steps. Remove every such read, or the loop will "
        "wait at the next one.",
        (p.reads_values_back, p.is_own_code),
        effects=(Effect("Whatever depends on those values, such as a log or an early stop, comes later."),),
        gains=True,
    ),
    Remedy(
        "upload-without-waiting",
        ("host-sync",),
        "Each of those stops is a copy to the GPU. Pass non_blocking=True to every one, and copy from pinned memory, "
        "which pin_memory=True on a DataLoader gives. Make small constants on the GPU once, before the loop.",
        (p.waits_only_in_uploads, p.is_own_code),
        effects=(
            Effect("Do not refill a pinned buffer of your own before its copy has finished.", changes_training=True),
        ),
        gains=True,
    ),
    Remedy(
        "batches-without-blocking",
        ("host-sync",),
        "Copy pinned batches with non_blocking=True.",
        (p.reads_values_back, p.has_blocking_copies),
        texts=dict.fromkeys(_FRAMEWORKS_WITH_LOOPS),
    ),
    Remedy(
        "frameworks-reads",
        ("host-sync",),
        None,
        (p.reads_values_back, p.is_in_the_frameworks_loop),
        texts={
            "transformers": "In TrainingArguments, logging_nan_inf_filter=False removes a read of the loss in each "
            "step.",
            "lightning": "self.log(..., prog_bar=True) reads its value back in every step. Log it without prog_bar.",
        },
    ),
    Remedy(
        "lighter-loop",
        _SLOW_LOOP,
        None,
        (p.is_in_the_frameworks_loop,),
        about=(host.SlowLine, host.SlowCode, host.HostSync, host.Paused, outside.Seen),
        texts={
            "transformers": _ITSELF + "The closest setting is a larger logging_steps.",
            "lightning": _ITSELF
            + "The closest settings are the Trainer's log_every_n_steps and enable_progress_bar=False.",
            "keras": _ITSELF + "The closest settings are fewer metrics, and verbose=2 in model.fit().",
            "ultralytics": _ITSELF + "The closest setting is plots=False.",
        },
    ),
    Remedy(
        "save-what-trains",
        ("checkpoint",),
        "Most of the weights are frozen, and are the same in every checkpoint. If you save those too, save only the "
        "ones that train, and load them with strict=False.",
        (p.is_mostly_frozen,),
        effects=(Effect("To resume, you must then load the frozen weights from where they first came.", None, True),),
        gains=True,
        texts={
            "lightning": "Most of the weights are frozen. Take them out of the checkpoint's state_dict in "
            "on_save_checkpoint(), and set self.strict_loading = False.",
            **dict.fromkeys(("transformers", "keras", "ultralytics")),
        },
    ),
    Remedy(
        "save-less-often",
        ("checkpoint",),
        "Save less often, to a local disk, or in the background (torch.distributed.checkpoint.async_save).",
        (p.fact("recurs"),),
        effects=(Effect("If you save less often, a crash loses more work."),),
        knobs=(Knob.SAVE_INTERVAL,),
        gains=True,
        texts={
            "transformers": "Save less often, or set save_only_model=True in TrainingArguments if you never resume.",
            "lightning": "Save less often, with every_n_train_steps= or every_n_epochs= in ModelCheckpoint. Or save "
            "in the background, with Trainer(plugins=[AsyncCheckpointIO()]).",
            "keras": "Save less often, with save_freq= or save_best_only=True in ModelCheckpoint.",
            "ultralytics": "Ultralytics saves after every epoch. With save=False it saves after the last one alone.",
        },
    ),
    Remedy(
        "save-in-the-background",
        ("checkpoint",),
        "Save to a local disk, or in the background (torch.distributed.checkpoint.async_save).",
        (p.fact("recurs", False),),
        gains=True,
        texts={
            "lightning": "Save to a local disk, or in the background, with Trainer(plugins=[AsyncCheckpointIO()]).",
            **dict.fromkeys(("transformers", "keras", "ultralytics")),
        },
    ),
    Remedy(
        "stop-collecting",
        ("garbage-collection",),
        "Remove gc.collect() and empty_cache() from the loop.",
        (p.fact("kind", "collecting by call"), p.is_not_the_frameworks_loop),
        effects=(Effect("Reserved memory may rise.", p.on_gpu),),
        gains=True,
    ),
    Remedy(
        "stop-detecting-anomalies",
        ("anomaly-detection",),
        "Remove torch.autograd.set_detect_anomaly(True).",
        (p.may_train,),
        effects=(Effect("A NaN is no longer traced to its source."),),
        knobs=(Knob.DETECT_ANOMALY,),
        gains=True,
        texts={"lightning": "Remove the Trainer's detect_anomaly=True, or torch.autograd.set_detect_anomaly(True)."},
    ),
    Remedy(
        "stop-blocking-launches",
        ("blocking-launches",),
        "Remove CUDA_LAUNCH_BLOCKING from your environment, or from the script that sets it. It is meant for "
        "debugging.",
        (p.on_gpu,),
        effects=(Effect("A CUDA error may then be reported at a later line than the one that caused it."),),
        gains=True,
    ),
    Remedy(
        "move-the-model",
        ("model-on-cpu",),
        'Move the model and each batch with .to("cuda"). If torch finds no GPU, run `gpuflow doctor`.',
        (p.fact("parameters"),),
        knobs=(Knob.USE_GPU,),
        texts={
            "lightning": 'Give the Trainer accelerator="gpu". If it then finds none, run `gpuflow doctor`.',
            "transformers": "Leave use_cpu off. If the Trainer then finds no GPU, run `gpuflow doctor`.",
            "ultralytics": "Choose the GPU with device=0. If Ultralytics then finds none, run `gpuflow doctor`.",
        },
    ),
    Remedy(
        "another-process",
        ("gil-contention",),
        "Move that thread's work to another process: a DataLoader worker if it makes batches, and otherwise a "
        "multiprocessing.Process. If it only polls for something, let it sleep in between.",
        (p.is_own_code,),
        about=(host.ThreadHoldsTheGil, outside.Seen),
        gains=True,
    ),
    Remedy(
        "fewer-threads",
        ("cpu-oversubscribed",),
        "Call torch.set_num_threads({threads}) at the start of the script, in place of any other such call. If there "
        "is none, OMP_NUM_THREADS={threads} does the same.",
        (p.fact("threads"),),
        about=(host.TorchThreads,),
    ),
    Remedy(
        "read-an-index",
        ("slow-start",),
        "If it reads every sample to learn its label or length, take those from a list or an index file.",
        (p.fact("reads_samples"),),
    ),
    Remedy(
        "save-for-later-runs",
        ("slow-start",),
        "If its result is the same in every run, save it to a file, and load that in later runs.",
        (p.is_own_code,),
        effects=(Effect("The file must be made again when the data changes."),),
    ),
    Remedy(
        "save-the-features",
        ("costly-stage",),
        "If its result is the same in every run, save it to a file, and load that in later runs.",
        (p.fact("before_training"),),
    ),
    Remedy(
        "evaluate-less",
        ("costly-stage",),
        "Evaluate a quarter as often, or on a quarter of the samples.",
        (p.fact("before_training", False), p.evaluates),
        (
            Safe(
                p.stage_has_a_loader,
                "Check that these passes only evaluate. If they collect experience to train on, they are needed.",
            ),
        ),
        (Effect("Early stopping and the choice of the best checkpoint see less."),),
        knobs=(Knob.EVALUATION_INTERVAL,),
        gains=True,
        texts={
            "transformers": "Evaluate a quarter as often. With load_best_model_at_end=True, save_steps must be a "
            "multiple of eval_steps.",
            "lightning": "Evaluate less, with the Trainer's check_val_every_n_epoch=, val_check_interval= or "
            "limit_val_batches=.",
            "keras": "Evaluate less, with validation_freq= or validation_steps= in model.fit().",
            "ultralytics": "With val=False, Ultralytics validates after the last epoch alone.",
        },
    ),
    Remedy(
        "lighter-stage",
        ("costly-stage",),
        "Use a larger batch for it, and compute its metrics once at the end, and not for each batch.",
        (p.fact("stall", "host"),),
    ),
    Remedy(
        "gather-once",
        ("costly-stage",),
        "Gather the ranks' results once at the end, and not for each batch.",
        (p.fact("stall", "communication"),),
    ),
    Remedy(
        "evaluate-on-every-rank",
        ("uneven-work",),
        "Evaluate on every rank, each on its own part of the data, as DistributedSampler(shuffle=False) gives. Then "
        "add up the ranks' sums and counts with all_reduce.",
        (p.fact("in_evaluation"),),
        effects=(
            Effect(
                "That sampler repeats a few samples to make the parts equal, which shifts the metric slightly.",
                None,
                True,
            ),
        ),
        gains=True,
    ),
    Remedy(
        "balance-the-batches",
        ("uneven-work",),
        "Balance the ranks' batches by tokens or pixels, and not by samples.",
        (p.fact("in_evaluation", False), p.batches_differ_in_size),
        effects=(Effect("Grouping by length makes batches less random.", changes_training=True),),
        gains=True,
    ),
    Remedy(
        "check-the-slow-rank",
        ("uneven-work",),
        "See whether the slow rank runs code that the others do not, or has a slower or throttled GPU.",
        (p.fact("in_evaluation", False), p.batches_are_alike),
        gains=True,
    ),
    Remedy(
        "import-all-ranks",
        ("gradient-sync",),
        "First record all ranks into one folder, or import all their traces together, to see whether one is late.",
        (p.fact("all_ranks", False),),
        gains=True,  # This puts it first, since the others gain nothing if a rank is late.
    ),
    Remedy(
        "exchange-once",
        ("gradient-sync",),
        "The job already accumulates gradients. Put both forward and backward inside `with model.no_sync():` for all "
        "but the last batch of each update. With Accelerate, give it gradient_accumulation_steps=, put each whole "
        "pass inside `with accelerator.accumulate(model):`, and remove your own counting and division of the loss.",
        (p.fact("repeats_exchanges"),),
        gains=True,
        texts={"transformers": 'Leave "sync_each_batch" out of gradient_accumulation_kwargs in accelerator_config.'},
    ),
    Remedy(
        "larger-micro-batch",
        ("gradient-sync",),
        "Double the batch on each GPU, and accumulate over half as many batches. The effective batch stays the same.",
        (p.exchanges_for_each_batch, p.batch_can_grow),
        effects=(Effect("A larger batch needs more memory, and batch normalisation sees other statistics."),),
        knobs=(Knob.BATCH, Knob.ACCUMULATION),
        gains=True,
    ),
    Remedy(
        "reduce-once",
        ("gradient-sync",),
        "Unless you already do, reduce gradients only for the last batch of each update: with FSDP 2, call "
        "model.set_requires_gradient_sync(False) for the others, or set_requires_all_reduce(False) between replicas. "
        "FSDP 1 has model.no_sync().",
        (p.uses_fsdp, p.is_known_to_accumulate),
        effects=(Effect("Gradients that are not reduced stay whole on each GPU, which takes more memory."),),
        texts=dict.fromkeys(_FRAMEWORKS_WITH_LOOPS),
    ),
    Remedy(
        "exchange-less-often",
        ("gradient-sync",),
        "Accumulate gradients over twice as many batches, with forward and backward inside model.no_sync() for all "
        "but the last.",
        (p.trains, p.uses_ddp, p.fact("repeats_exchanges", False)),
        effects=(Effect("That doubles the effective batch, which may need another learning rate.", None, True),),
        knobs=(Knob.ACCUMULATION,),
        gains=True,
        texts={
            **dict.fromkeys(("transformers", "lightning"), "Accumulate gradients over twice as many batches."),
            "ultralytics": "Use a larger batch=, so that each exchange serves more samples.",
        },
    ),
    Remedy(
        "compress-gradients",
        ("gradient-sync",),
        "Halve the bytes with DDP's bf16_compress_hook.",
        (p.trains, p.uses_ddp, p.sends_whole_gradients),
        effects=(Effect("Compressed gradients keep 7 bits of mantissa."),),
        gains=True,
        texts={
            "lightning": "Halve the bytes with DDPStrategy(ddp_comm_hook=bf16_compress_hook).",
            **dict.fromkeys(("transformers", "ultralytics")),
        },
    ),
    Remedy(
        "stop-finding-unused",
        ("gradient-sync",),
        "Turn off find_unused_parameters.",
        (p.looks_for_unused_parameters,),
        (Safe(p.uses_every_parameter, "Check that every step uses every parameter. DDP raises an error otherwise."),),
        texts={"transformers": "Set ddp_find_unused_parameters=False in TrainingArguments."},
    ),
    Remedy(
        "shard-in-half-precision",
        ("gradient-sync",),
        "Give FSDP a mixed-precision policy with bfloat16 parameters, which halves the bytes that it gathers.",
        (p.uses_fsdp, p.runs_in_full_precision),
        effects=(Effect("It changes the numerics: activations keep 7 bits of mantissa."),),
        gains=True,
    ),
    Remedy(
        "more-work-for-each-exchange",
        ("gradient-sync",),
        "Use a larger batch on each GPU. FSDP gathers the weights for every batch, so accumulating saves little.",
        (p.uses_fsdp, p.is_not_known_to_accumulate, p.batch_can_grow),
        effects=(Effect("The effective batch grows, which may need another learning rate.", p.trains, True),),
        gains=True,
    ),
    Remedy(
        "split-less",
        ("gradient-sync",),
        "Split the model over fewer GPUs, or give it a larger batch.",
        (p.never_trains,),
        gains=True,
    ),
    Remedy(
        "check-the-transport",
        ("gradient-sync",),
        "Check with NCCL_DEBUG=INFO that NCCL uses the fastest link between the GPUs.",
        (p.uses_nccl,),
    ),
    Remedy(
        "check-the-cooling",
        ("throttled",),
        "Check cooling and airflow, the power supply, and the limit in `nvidia-smi -q -d POWER`.",
        (p.fact("reasons"),),
        gains=True,
    ),
    Remedy(
        "choose-a-free-gpu",
        ("gpu-shared",),
        "Find it with nvidia-smi, or choose a free GPU with CUDA_VISIBLE_DEVICES.",
        (p.fact("busy_before"),),
    ),
    Remedy(
        "ask-for-fewer-gpus",
        ("idle-gpu",),
        "If you pay or queue for them, ask only for the GPUs that the job uses.",
        (p.fact("unused"),),
        about=(gpus.UnusedGpus,),
    ),
    Remedy(
        "a-rank-on-each-gpu",
        ("idle-gpu",),
        "To train on all of them, run a process on each GPU, with torchrun and DistributedDataParallel.",
        (p.trains,),
        effects=(
            Effect(
                "The effective batch grows with the processes, unless you divide batch_size by their number.",
                None,
                True,
            ),
        ),
        about=(gpus.UnusedGpus,),
    ),
    Remedy(
        "keep-the-model-on-one-gpu",
        ("idle-gpu",),
        "Keep the model on one GPU, in place of DataParallel or device_map. Give the others up, or run a process on "
        "each. A model that is too large for one can be sharded with FSDP.",
        (p.fact("shares"),),
        (Safe(p.fits_on_one_gpu, "Check that the model and a whole batch fit on one GPU."),),
        about=(gpus.GpusTakeTurns,),
    ),
    Remedy(
        "finish-without-the-gpu",
        ("idle-gpu",),
        "Move the work that follows training to a second job, which asks for no GPU.",
        (p.is_own_code,),
        about=(gpus.HeldAfterTraining,),
    ),
    Remedy(
        "record-the-job",
        ("slow-getitem", "slow-host-code", "kernel-launch", "small-model"),
        "Attaching cannot show which change would help. Put `gpuflow run` in front of the command next time.",
        (p.is_seen_from_outside,),
    ),
]
