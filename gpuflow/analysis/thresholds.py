"""Every number that a judgement rests on, with its reason. Shares are from 0 to 1, times seconds, and sizes bytes."""

from gpuflow.units import KIB, MIB

# Verdicts
HEALTHY_STALL = 0.15  # well-tuned jobs lose up to this to epoch changes, logging and launches
MOSTLY_IDLE = 0.3  # Below this utilisation, a job without steps is taken to wait for its own code.
BRIEF_ITEM = 0.01  # an item that is evaluated this fast is small, so a batch of them fits
CALLS_IN_A_ROW = 12  # The first detailed steps time this many consecutive calls of a model.
MOSTLY_GROWS = 0.8  # An input is growing if this share of those calls has a longer one than the call before.
FEWEST_STEPS = 5  # With fewer steps, one slow step would decide the verdict.
HEAVY_PROBES = 0.08  # Above this share of the run and the next share of a host stall, the probes may be its cause.
PROBES_OF_HOST_STALL = 1 / 3
DISAGREEMENT = 0.3  # No verdict holds if gpuflow's busy share and NVML's differ by this much.
SOME_DISAGREEMENT = 0.08  # A smaller difference comes from the edges of NVML's windows, and is not reported.
SHORTEST_NVML_CHECK = 3.0  # NVML's window may be a second, so a shorter run gives too few samples
PROBE_COST_PER_STEP = 30e-6  # The hooks that stay on cost about half of this with warm caches, and more with cold ones.

# Warm-up
LONGEST_WARMUP = 10  # Caches, cuDNN's search and compilation are done within this many steps.
WARMUP_AT_MOST_ONE_IN = 5  # At most one step in this many is warm-up, so a short run keeps a steady state.
WARMUP_SAMPLE = 2000  # An early step is compared with this many later steps.
WARMUP_OVER_MEAN = 3  # an early step is warm-up if it is this many times the later mean,
WARMUP_OVER_SLOWEST = 1.5  # and this many times the slow later steps, since a stall that recurs is no warm-up
WARMUP_OUTLIER_ONE_IN = 200  # One later step in this many may be slower still, and not count as recurring.
LONG_FIRST_CALL = 0.25  # A lazy import or a logger's first write between steps takes less than this.

# Stages
STAGE_MATTERS = 0.05  # A stage with a smaller share of the steps' time gets no verdict of its own.
SET_UP_GAP = 10  # Before training, a rare gap in Python that lasts this many typical batches is start-up.
RARER_EVALUATION = 4  # This factor on the interval removes most of the cost, and still gives a curve.
SLOW_START, SLOW_START_SHARE = 2.0, 0.15  # Building a model takes fewer seconds, and a smaller share of the job.
LONG_START, LONG_START_SHARE = 20.0, 0.3  # A start-up this long outlasts imports and building a model.
LONG_ENDING = 3.0  # After the last step, stopping workers and Python takes less than this.
SLOW_START_OF_A_PART = 60.0  # This replaces SLOW_START for a job that has not finished.

# Attribution
DONORS_PER_BLOCK = 48  # This many detailed steps give a block of steps stable proportions.
FIRST_DETAILED = 20  # This many first steps are all detailed, and would outweigh the later ones in a mean.
LONG_RUN, ENOUGH_DETAILED = 200, 8  # With this many steps and later detailed ones, the first are left out.
REACH = 1.3  # The longest detailed step's proportions hold for steps up to this many times as long.
SYNC_ROUND_TRIP = 50e-6  # a sync that outlasts this, on a drained stream, waits for work on another stream
# In a step with this many marks, a median lag below CLOCK_ERROR is only an event's delay in reaching an idle card.
MANY_MARKS, CLOCK_ERROR = 100, 20e-6
LONGEST_COPY_CALL, SLOWEST_LINK = 500e-6, 10e6  # One PCIe 1 lane carries 25 times this many bytes a second.
SHORTEST_COLLECTIVE = 50e-6  # about what the smallest all-reduce between two cards takes
SAMPLED_BLOCK = 8.0  # This many seconds of a run have enough stacks to give a share within a few points.

# NVML
BUSY = 0.1  # utilisation that a display or an idle context does not reach
UNDER_LOAD = BUSY / 4  # a starved job still wakes its GPU's clock and link
BEFORE_THE_JOB = 1.0  # NVML's longest window: an earlier sample holds none of the job's kernels
FEWEST_SAMPLES_BEFORE = 2  # A single sample may be the tail of the previous job.
COMPANY = 1.2  # A GPU is shared above this mean count of processes. A brief visitor stays under it.
UNLISTED_TENANT = 256 * MIB  # This much memory outside listed processes is about the smallest CUDA context.
LASTING_SLOWDOWN = 0.3  # A slowdown must show in this share of loaded samples, as healthy cards have brief ones.
NVML_BLOCK, FEWEST_NVML_SAMPLES = 6.0, 4  # a block this long, with this many samples, averages out the windows' edges
NVML_TOLERANCE = 0.03  # NVML counts in whole percent, and rounds a brief kernel up
NVML_EDGE = 0.05  # The timestamp of a window may be off by this much.
POWER_CAPPED = 0.5  # This share of the top clock applies if the limit is unknown. A capped healthy T4 runs at 0.57.
LOWERED_LIMIT = 0.95  # A power limit below this share of the card's default has been lowered.
SLOWED = 0.9  # Below this share of its highest clock, a card counts as throttled.
NEIGHBOUR_BUSY = 2 * BUSY  # With this utilisation before the job, a neighbour computes and does not only hold memory.
NEIGHBOUR_MATTERS_AT = 0.2  # A job with a smaller share of compute loses nothing by sharing its GPU.
NEIGHBOUR_TAKES_AT_MOST = 0.6  # the driver gives two busy processes about equal turns

# Imported traces
FEWEST_TRACED_STEPS = 3  # in fewer, a rank may be late only because its profiler started late
LOST_LAUNCHES = 0.05  # If a larger share of launches has no kernel, records were dropped. Edges lose a few.
MANY_SKIPPED_EVENTS = 100  # with more, kernels may be missing along with their launches
UNSEEN_LOADER_DOUBT = 0.5  # a trace shows neither the machine's cores nor what handing a batch over will cost
SPARE_WORKERS = 1.5  # Advise this many times the workers that just keep up, since they slow each other.
PROFILER_DOUBT = 0.6  # the profiler itself slows every operator, so part of the host's time is its own

# Ranks
MEETING_SLACK = 0.25  # Ranks that end a step within this share of a usual step ended it together.
OUT_OF_STEP = 0.5  # If a larger share of the measured steps ends early, the ranks do not wait for each other.
MOST_DRIFT = 1e-3  # Two hosts' clocks drift less than this, which is several times a poor crystal's error.
UNSURE_MATTERS = 0.25  # An excess below this share of a usual step is jitter.
SURELY_A_WAIT = 0.75  # A stall is a wait if NVML saw a kernel for this share of it. The rest is sampling error.
STRAGGLER_COST = 0.05  # A late rank that costs a smaller share of the run is not worth a fix.
STRAGGLER_STALLS = 0.12  # A late rank that explains a smaller share of the stalls is a distraction.
STRAGGLER_BLAME = 0.7  # Among a few ranks, a straggler must cause this share of all waits.
STRAGGLER_LEAST_BLAME, STRAGGLER_OVER_FAIR_SHARE = 0.3, 3  # Among many ranks, far more than a fair share is enough.

# Which findings are shown
WORTHWHILE = 1.05  # a smaller gain is lost in the noise between runs
NOTICEABLE = 1 - 1 / WORTHWHILE  # the share of time whose removal is worthwhile
CLEARLY_NOTICEABLE = 1.5 * NOTICEABLE  # for losses that are inferred, and so may be overstated
NEAR_TIE = 1.15  # within this, a specific cause goes before more workers or more cores
LEAST_LEFT = 0.01  # At least this share of the time is left, since a record cannot resolve gains above 100x.
SMALLEST_LINE = 0.01  # A line with a smaller share of the run has only a few samples.
AT_THE_FLOOR = 1.02  # Within this factor of the time that loading alone takes, loading is the limit.

# How sure a rule of thumb is: the share of the removed time by which it may be off
MEASURED_DOUBT = 0.15  # the time was measured, and the fix removes it all
OVERLAP_DOUBT = 0.25  # the fix hides or evens out time, which is never perfect
ESTIMATED_DOUBT = 0.3  # the time left after the fix is itself an estimate
CLOCK_DOUBT = 0.4  # memory-bound kernels do not follow the clock
DIFFUSE_DOUBT = 0.8  # no line stands out, so the fix is not known

# Other programs
OTHERS_TAKE = 0.2  # If others take a smaller share of the job's cores, it hardly ever waits for one.

# Loaders
WORKERS_HELP = 1.15  # This gain from workers or cores is preferred to changing the code.
MUCH_TO_GAIN = 1.3  # Under this ceiling, WORKERS_HELP would demand nearly all of the possible gain.
WORKERS_HELP_TINY_ROWS = 1.5  # handing tiny batches over eats a smaller gain
MOSTLY_CPU = 0.5  # Above this CPU share of loading, workers need cores. Below it they wait for storage.
CODE_OVER_WORKERS = 1.5  # Changing code is harder than adding workers, so it must gain this many times as much.
CORES_MATTER = 0.3  # If a smaller share of loading is CPU time, more cores change little.
LOADING_MATTERS = 0.25  # If loading takes a smaller share of a batch's time, collating is the cause.
COLLATE_MATTERS = 0.35  # The default collate takes a far smaller share of a batch's time.
SAMPLER_MATTERS = 0.2  # A sampler is slow if it takes this share of the wait for a batch.
HANDOVER_MATTERS = 0.3  # Handover is part of every wait for a worker, so it counts only from this share.
COLLECTING_MATTERS = 0.25  # Ordinary allocation keeps the garbage collector under this share of loading.
TRANSFORM_STANDS_OUT = 0.25  # One transform of a usual pipeline takes a smaller share of loading.
MANY_LEAVES = 16  # With more objects in a batch, their number costs more than their bytes.
FEWEST_BATCHES = 5  # A mean leaves out warm-up only if this many steady batches remain.
FEWEST_BATCHES_FOR_A_TAIL, FEWEST_SLOW_BATCHES = 10, 2  # one slow batch is a hiccup, and no tail
SLOW_BATCH = 4  # A batch that takes this many times the median is beyond the spread of ordinary files.
TAIL_IS_RARE = 0.25  # If a larger share of batches is slow, they are a second kind of sample and not a tail.
HEAVY_TAIL = 0.4  # The slow batches must take this share of all loading time.
TAIL_EXPLAINS_ALL = 0.7  # If the slow batches take this share of loading, cheap rows are not the cause.
TRIMMED_TAIL = 1.5  # A slow batch is assumed to take this many times the median once its sample is fixed.
SETTINGS_SUFFICE = 0.7  # Settings are easier, so they win if they give this share of the gain from fixing samples.
IN_TABLES = 0.5  # Loading goes row by row if this share of it is in pandas' indexing.
TINY_SAMPLE = 40e-6  # no file is read or decoded this fast, so the row was in memory
SMALL_ROW = 32 * KIB  # a larger row costs by its bytes, which indexing in batches does not save
LARGE_BATCH = 16  # With fewer rows in a batch, a single look-up saves little.
ROWS_ARE_CPU = 0.6  # Look-ups in memory never wait, so at least this share of loading is CPU time.
LEFT_AFTER_BATCHING = 0.05  # This share of the cost remains when a whole batch is indexed at once.
LEFT_AFTER_PACKING = 0.1  # This share of the handover remains when a batch is a few tensors.
CROWDED = 0.3  # A worker is crowded if it waits for a core for this share of its time.
THREADS_OVER_LOADING = 0.5  # A worker's other threads must use this share of its own CPU time to be blamed.
THREADS_OVER_HANDOVER = 6  # They must also use this many times a usual handover, which runs on such a thread.
CROWDING_SHARE = 0.1  # They must also use this share of a rank's cores.
HOLDS_THE_GIL = 0.5, 1.1  # A pool on fewer cores is waiting, and one on more runs without the GIL.
BUSY_THREADS = 0.15  # Monitors and log writers use fewer cores than this.
THREADS_EXPLAIN = 0.5  # Threads are blamed if their CPU time exceeds this share of the stall and the loop's does not.
LOST_IN_THE_MODEL = 0.3  # GIL waits follow every operation, so this share of the host's loss is in the model.
TOO_MANY_THREADS = 1.5  # Up to this many threads for each core may be running on hyper-threads.
POOL_AT_WORK = 0.25  # Autograd's thread alone uses fewer cores than this in a loop that waits.
HELPERS_EXPLAIN = 0.5  # Helper threads explain loading's sleep if their CPU time is this share of it.
SLEEP_MATTERS = 0.2  # Loading that sleeps for a smaller share of its time is not waiting for helpers.
WORKERS_FOR_EACH_CORE = 1.5  # A few extra workers fill the gaps, and any more only take turns.
FEEDS_EACH_STEP = 0.5  # Two loaders are partners if each feeds this share of the other's steps.
MOST_STOLEN = 0.25  # Waits beyond this share of the CPU time are taken for real I/O.
UNREAD_CPU = 2  # A batch without a CPU reading is taken to compute for at most this many times the median.
FINEST_TICK, TICK_ROUNDING = 4e-3, 0.002  # a clock is coarse if every reading is so near a multiple of a longer tick
POOLED_TICKS = 32  # A block of batches with this many ticks has a CPU share that is right within a few percent.
CORES_ARE_FULL = 0.9  # Cores are full when they are busy for this share of the time.
MOST_WORKERS = 32  # With more workers, the training process cannot receive fast enough.
WORKER_RAM_GUESS = 300 * MIB  # A worker that has imported torch has about this much private memory.
USABLE_SHARED_MEMORY = 0.6  # Queues may fill this share of /dev/shm. Batches in use and other jobs need the rest.
USABLE_RAM = 0.7  # Workers may take this share of free RAM, since they grow and the page cache needs the rest.
DEFAULT_PREFETCH = 2  # This is DataLoader's default.

# Recipes for a loader that more workers cannot help
RECIPE_MATTERS = 0.3  # If a recipe saves a smaller share of loading, the slow line is the better lead.
DECODING_A_PIXEL = 25e-9  # This includes cropping, for a JPEG that is stored a little larger than it is used.
LARGE_IMAGES = 3  # If decoding takes this many times that estimate, the files are much larger than needed.
CACHE_FITS = 0.5  # A cache may take this share of the free RAM.
LEFT_IN_SHARDS = 0.2  # This share of the wait for a small file remains, since most of it is for opening.
SMALL_FILE = MIB

AUGMENTING_ON_GPU = 1.5e-3  # The loop spends this long on each image to launch the kernels of a few transforms.
DRAFTING_AN_IMAGE = 150e-6  # Opening a small JPEG and turning it into a tensor takes this long at least.
OPENING_MATTERS = 0.4  # The first batches of the epochs must add this share to a stream's loading.
OPENING_OVER_USUAL = 4  # A first batch must also take this many times as long as a usual one.
SMALL_IMAGE = 1024  # Arrays with fewer pixels are more likely features, which uint8 cannot hold.

# Batch sizes that are advised
LARGEST_TRAINING_BATCH = 128  # A larger batch on each GPU would change the training recipe.
LARGEST_BATCH = 1024
FEWEST_BATCHES_IN_AN_EPOCH = 20
MEMORY_TO_FILL = 0.7  # Fill only this share of the card, since batches vary and the allocator leaves gaps.

# Predictions
CLOSE_ENOUGH = 0.97  # A smaller setting is preferred if it reaches this share of the best gain.
WORTH_A_SETTING = 1.04  # A setting must gain this much, which is beyond the replay's usual error.
FRUITLESS_GAIN, FRUITLESS_TRIES = 1.01, 2  # the search for workers stops after so many tries that gain less
AT_THE_CEILING = 0.995  # nothing is left to search for
TRUSTED_ERROR = 0.08  # If the replay misses the recorded run by more, the range widens twice as fast.
HOPELESS_ERROR = 0.25  # beyond it, the model has missed something, and gives no number
LEAST_DOUBT = 0.04  # what identical reruns differ by
DOUBT_ON_CPU = 0.15  # the model's own threads compete with workers in ways that no record shows
DOUBT_ON_FULL_CORES = 0.1  # cores that are all busy share caches and memory, and each runs slower than one alone did
MOST_SPINNING = 1.7  # A thread pool spends up to this many times its work waiting for a member without a core.
# At worst, each brief operation of a model on the CPU waits for a thread's next turn on a core.
CROWDED_MODEL, MOST_CROWDING = 3, 0.4  # That adds this many times the model's time, up to this share of the run.
START_DOUBT = 0.2  # Start-up and exit vary by this share with the state of the disk's cache.
LARGE_CHANGE = 0.2  # A change of this share of the run's time carries all of the doubt.
DOWNSIDE = 1.5  # The doubt is this many times larger downwards, since what a replay omits mostly costs time.
GPU_SPEED_RANGE = 1 / 1.15, 1.05  # This applies without a replay. Launches do not speed up with the GPU.
RUN_AHEAD = 8  # A loop that never waits for its device is taken to run this many steps ahead.
MINOR_PART = 1 / 20  # A cost below this share of a batch is not worth simulating.
# What workers and pinning cost, for a run that used neither and so could not show it.
FORK_SECONDS, WORKER_SETUP_SECONDS = 0.012, 0.02
HANDOVER_PER_TENSOR, HANDOVER_PER_BATCH = 0.3e-3, 1.5e-3
SHARED_MEMORY_RATE, PINNING_RATE = 1.5e9, 5e9
MAPPING_RATE = 2.5e9  # the receiver faults in each page of a batch's shared memory, and later frees it
WITH_COLD_CACHES = 1.4  # A handover in a job takes this many times as long as in the launcher's calibration.
DOUBT_ON_OTHER_WORK = 0.1  # This applies when loading gets cheaper, since that saving comes from sampled stacks.
TAKING_TURNS = 1.03  # Workers that share cores with the loop lose their caches, and need this much more CPU time.
OTHERS_MATTER = 0.4  # gpuflow and the kernel use fewer cores than this, so more means other programs.
# In a worker, torch has one thread. The others' CPU time in tensor code is part work, and part spinning for the next.
POOL_WORKS, POOL_WORKS_AT_MOST = 0.2, 0.7
RECEIVER_SHARE = 0.5  # The receiver does this share of an exchange with a worker, in which they take turns.

# Host time
LAUNCH_COST = 25e-6  # the host time that one tensor operation plausibly takes, Python included
# Backward makes at most about this many tensors for each one of forward, recomputing included.
BACKWARD_FOR_EACH_FORWARD = 6
LAUNCHES_MATTER = 0.1  # If launches explain a smaller share of a phase's idle time, time in torch is something else.
USUAL_QUANTILE, USUAL_MARGIN = 0.9, 1.5  # A step is a rare stall if it loses more than the margin times this quantile.
LIKE_STEPS = 3  # This is the fewest detailed steps among which one odd step is outvoted.
PAUSE_OWNS_ITS_LINE = 0.02  # If a pause takes this share of the host's loss, its line's samples are that pause.
MOSTLY_UNBLOCKED = 0.5  # If a smaller share of a line's time is not blocked, that share is sampling error.
SITE_STANDS_OUT = 0.5  # One line stands out if it has this share of the time.
LIBRARY_STANDS_OUT = 0.5  # A library call needs only this share of its line's time, as samples often lack frames.
TORN_SAMPLES = 0.01  # py-spy does not pause the job, so this share of stacks may join frames of two moments
IDIOM_STANDS_OUT = 0.5  # If one idiom has this share of the time, its remedy removes most of the cost.
SAVED_BY_VECTORISING = 0.8  # Vectorising replaces this share of a loop's launches with a few larger operations.
LINES_AFTER_A_COPY = 6  # A slow line within this many lines after a copy is taken to work on what was copied.
MANY_SYNCS = 3  # One or two syncs in a step only log the loss.
ON_CPU_SHORTEST_STALL = 0.10  # without a GPU, part of any step is plain Python, and no change removes it
REPEATED_COMPILES = 3  # once more for evaluation, and once for dynamic shapes, is normal
ANOMALY_SHARE = 0.75  # Anomaly detection causes this share of the host's loss. The rest is launching, which stays.
MODEL_MATTERS = 0.3  # A model that takes a smaller share of the run gains little from a GPU.
RARER_SAVES = 10  # This factor on the interval between saves removes nearly all of their cost.

# Copies
SMALL_COPY = 256 * KIB  # below it, latency costs more than bytes
LARGE_COPY = MIB  # from here, a copy's time shows the link's rate
NOT_THE_BATCH = 2  # A copy of this many times the largest batch is more than padding explains.
OFFLOADED = 0.1  # A model is offloaded if each step copies this share of its weights to the GPU.
MANY_COPIES = 12  # This many copies in a step are more than a batch's usual fields.
LINK_EFFICIENCY = 0.75  # what large pinned copies reach of the nominal rate
CRAWLING_LINK = 0.35  # Healthy servers whose GPUs share a switch were recorded at 0.4 of the nominal rate.
SHOWS_THE_LINK = 8 * MIB  # On a fast link, a smaller copy's time is mostly the overhead of the call.
NARROWED_LINK = 0.45  # Many healthy servers and laptops give a card half of its lanes, so this is below a half.
USUAL_PINNING_GAIN = 2.0  # This is assumed when the rates were not measured.
SAVED_BY_UINT8 = 0.75  # A byte in place of a float32 saves this share of a copy.
SAVED_BY_STACKING = 0.9  # One larger copy saves this share of the time of many small ones.

# Efficiency. Gains are rules of thumb around published ones, until a trial measures them.
VOLTA, AMPERE = 7.0, 8.0  # compute capabilities: tensor cores begin with the first, and TF32 and bf16 with the second
MOSTLY_COMPUTING = 0.5  # With a smaller share of compute, the stalls come first and would absorb any gain.
SMALL_GAIN = 1.02  # This gain is worth one line of code.
REACHED_OF_PEAK = 0.7  # Large matrix products reach this share of a card's peak.
UNKNOWN_CARD_TFLOPS, UNKNOWN_CARD_BANDWIDTH = 15.0, 600e9  # a middling card, in float32
MOST_IN_PRODUCTS, UNCOUNTED_IN_PRODUCTS = 0.85, 0.6  # Products take these shares of compute, at most and by default.
LARGE_MODEL = 5e6  # An uncounted model with this many parameters is taken to be mostly products.
TF32_GAIN, TF32_GAIN_AT_EQUAL_PEAK = 2.7, 1.6  # Products speed up this much on A100s, and on GeForce cards.
HALF_OVER_FLOAT32, HALF_OVER_TF32 = 3.5, 1.8
SAVED_BY_FUSING = 0.6  # Fusing saves this share of the optimizer's time.
SCORE_PASSES, MOST_IN_SCORES = 14, 0.4  # Scores cross memory this often, and take at most this share of compute.
SAVED_BY_CHANNELS_LAST, SAVED_BY_COMPILING, SAVED_BY_A_LARGER_BATCH = 0.15, 0.17, 0.2  # These are shares of compute.
MOSTLY_CONVOLUTIONS = 0.5  # A model is convolutional if convolutions are this share of its FLOPs.
BRIEF_OPERATION = 300e-6  # A product that is briefer, with its backward pass and nearby work, cannot fill a GPU.
ROOM_FOR_MORE = 0.35  # If a smaller share of the card's memory is in use, twice the batch fits.
RULE_OF_THUMB_DOUBT = 0.7  # Published gains for mixed precision run from 1.5x to 5.5x, so the doubt is wide.

# Needless work
MOST_TEXTS_READ = 200_000  # This many texts from each worker give the padding share well within one point.
MOST_GROUPED = 50  # batches that Transformers sorts together
WORTH_ANOTHER_ORDER = 1.15  # Grouping by length changes the order of the samples, so it must gain this much.
SLOWEST_LAUNCH = 2 * LAUNCH_COST  # a host that seems to take longer for each tensor is waiting for its queue
UNHINDERED = 0.25  # This quantile of host time picks the steps that waited least for the launch queue.
SAME_SIZE = 1.05  # Sizes within this factor count as the same.
NEVER_FULLER = 0.9  # The card is never filled beyond this share, counting other processes and libraries.
MOST_IN_EMULATION = 0.95  # Emulated products are so slow that they may take this share of compute.
ENOUGH_ENVIRONMENTS = 8  # with more, a policy's launches are a small part of each of their steps
MOSTLY_IN_ENVIRONMENTS = 0.5  # If they take this share of a rollout, more environments help only in parallel.
LARGEST_INFERENCE_BATCH = 32  # beyond it, what stays with each item is most of the time
USUAL_UPLOAD_RATE = 6e9  # bytes a second, from memory that is not pinned
BRIEF_KERNEL = 20e-6  # A longer kernel already fills the GPU, and takes twice as long for two items.
SMALL_PART_OF_A_TABLE = 0.1  # If a step looks up a larger share of the rows, sparse gradients cost as much.
TABLE_MATTERS = 0.7  # Embedding tables must hold this share of all gradients' bytes.
UNBATCHED_DOUBT = 0.7  # The doubt is wide because the time that is left is a small remainder.
LOGITS_MATTER, SAME_REQUEST = 0.05, 0.03  # Logits must take this share of the card, and match the request this closely.

# Patterns
FEWEST_STEPS_FOR_DIPS, FEWEST_DIPS = 10, 3  # a period needs two gaps
DIP_OVER_STALL, DIP_OVER_STEP = 3, 0.5  # a dip is this many usual stalls, and this much of a usual step on top
IDLE_EVALUATION = 0.5  # An evaluation that idles for this share of its step shows as a dip too.
DEEP_DIP_QUANTILE, HICCUP = 0.9, 0.3  # hiccups under this much of the deep dips would hide their period
DIPS_MATTER = 0.05  # Dips are reported if they take this share of the run.
VISIBLE_STALL, VISIBLE_STALL_SHARE = 0.3, 0.25  # Such a stall in each step shows as a swing in nvidia-smi.
PERIOD_SLACK, REGULAR = 0.15, 0.7  # dips have a period when this many of their gaps are so near the median
COINCIDES = 0.7  # An event lines up with the dips if it coincides with this share of them.
EVENTS_PER_DIP = 3  # an event that is more frequent coincides by chance
PAUSE_EXPLAINS_DIP = 0.2  # A pause explains a dip if it takes this share of its length.
DATA_EXPLAINS_DIP = 0.5  # A wait for data explains a dip if it takes this share of its length.
FEWEST_STEPS_FOR_TRENDS, TREND_PARTS, LASTING_PARTS = 48, 12, 3  # a stretch counts from a quarter of the run
CHANGED_SHARE = 0.2  # A smaller change between stretches only crosses the verdict's border.
SLOWDOWN = 1.25  # This factor from the first quarter to the last is beyond a machine's own drift.
SLOWDOWN_BY_THIRD_QUARTER, SLOWDOWN_SLACK = 1.1, 0.05  # it must grow throughout, and not only at the end
VARYING_SHAPES = 8  # This many distinct sizes are more than a last short batch and a few buckets.
MANY_SKIPPED_STEPS = 0.1  # a scaler skips a few while it finds its scale

# Comparisons
COMPARED_BLOCKS = 10  # means of blocks are nearly independent, as single steps are not
CONFIDENCE = 2.26  # Student's t at 95%, for those blocks
RERUN_NOISE = 0.02  # Two runs differ by this share of a step for reasons that neither can show.
NOISE_OF_EPOCHS = 0.1  # This caps the noise between runs of the same epochs, whose steps vary alike.
FEWEST_COUNTED = 3  # This many batches are needed for a mean of their tokens and its error.
SAME_TOKENS, TOKEN_ERRORS = 0.02, 3  # counts agree within this share, and this many standard errors
MOST_SLACK = 0.1  # Dropping the last batch may excuse at most this share of an epoch.
OTHER_IMAGES = 1.25  # Padding and random scales change the size of the largest image by a smaller factor.
OTHER_BATCH = 0.05  # A last short batch changes the mean batch by a smaller share.

# Trials
LEAST_NOISE = 0.01  # Runs of one setting are taken to differ this much, however alike the few that were made.
LONGER_BATCHES = 1.5  # Memory must have room for batches this many times the longest in a trial.
SAME_WEIGHTS = 1e-5  # Another memory layout may round the sum of the weights differently by this share.
NOISIEST_LOSS = 0.25  # If noise excuses a difference beyond this share of the loss, the check shows nothing.
CHANCE_ERRORS = 4  # With other random numbers, the mean loss may differ by this many standard errors.
DRIFT_OF_OTHER_DRAWS = 0.1  # With other random numbers, a short trial's loss drifts by up to this share.
LOSS_BLOCK = 5  # steps whose losses are averaged, since dropout moves single ones
DISTINCT_LOSSES = 0.25  # Even in bfloat16, a real loss has a new value in more than this share of the steps.
OVER_SPREAD = 3  # A loss may differ by this many times the difference between two baselines.
LOSS_ROUNDING = 0.03  # Lower precision moves the loss by this share in a run that trains as well.

# Memory
SMALLEST_CONTEXT = 150 * MIB  # A process needs at least this much on its GPU, beside its tensors.
SMALLEST_ON_DEVICE = 16 * MIB  # Workspaces and small caches grow by less than this.
SMALLEST_ON_HOST = 200 * MIB  # Python's own heap varies by less than this.
FEWEST_BURSTS = 3  # the first evaluation and the first checkpoint each take memory once
BURST_OF_THE_LARGEST = 0.2  # a smaller rise between two readings is the heap's own wandering
OVERDUE = 1.5  # Bursts have ended if none comes for this many times the longest gap between them.
KEPT_BLOCKS = 3  # One or two live blocks from a line are just its latest outputs.
LEAK_OUTLASTS = 10  # If inference could run this many times as long, its growth is just the results that it keeps.
LEAK_MATTERS = 0.1  # A leak is blamed if it has grown to this share of the live tensors.
STALE_MATTERS = 0.1  # Unused tensors are blamed if they are this share of the live tensors.
RESIDENT_MATTERS = 0.35  # If resident data is a smaller share of the live tensors, a smaller batch frees more.
SMALL_SLICE = 0.5  # A slice is small if it shows less than this share of the memory that it holds.
BATCH_MATTERS = 0.15  # If the batch is a smaller share of the memory needed, even a batch of 1 frees little.
LEAKING_TOGETHER = 30.0  # processes last seen this close in time were growing at once
# Growth fills memory that was reserved earlier if the virtual size grows by less than this share of it.
STILL_MAPPING, FEWEST_MAPPED_READINGS = 0.1, 6
LAST_READINGS = 3  # This many last readings tell which stage a leak ended in.
URGENT_LEAK = 24 * 3600.0  # A leak that fills the memory within this time matters more than speed.
SPIKE = 1.25  # A batch this many times the largest earlier one is beyond ordinary padding.
UNLIMITED = 0.99  # A limit above this share of the card is no limit, since the allocator rounds it.
NEW_PEAK = 1.01  # A peak within this factor of what was held before is only rounding.
EVALUATION_OVER_TRAINING, EVALUATION_MARGIN = 1.2, 64 * MIB  # a larger evaluation batch alone stays under this
FEWEST_EVALUATION_STEPS, MOSTLY_WITH_GRAD = 2, 0.7  # The first detailed step may still be training's.
NEARLY_FULL = 0.1  # The kernel starts to kill when about this share of RAM is left.
LAST_HOST_SAMPLES = 10  # These samples cover about as many seconds before the end.
TORN_STEPS = 64  # In a killed process, other tables may be this many steps ahead of the steps table.
SILENCE = 8.0  # A run with no recorded end is taken to be dead after this long without a write.
# A live view looks for causes again once a share has moved this far, or the run has grown this much older.
SAME_SHARE, CAUSES_LAST, CAUSES_LAST_OF_THE_RUN = 0.03, 60.0, 0.25

# A job that is seen only from outside
OUTSIDE_WINDOW = 0.5  # Stacks and utilisation are matched in windows of a few NVML samples.
SAMPLED_ENOUGH = 0.3  # A window with a smaller sampled share lies between two of py-spy's recordings.
SHORTEST_LOOK = 3.0  # With fewer seconds of samples, one pause would decide the verdict.
LOOKS_AT_THE_GIL = 10  # with fewer, a thread that holds it now and then may seem to hold it always
SAMPLING_ERROR = 0.025  # A share from a few hundred stacks may be off by this much.
WORKERS_ARE_BUSY = 0.7  # Busy workers load for this share of their time, and hand batches over in the rest.
LINK_IS_IN_USE = 0.02  # Small copies use less than this share of the link, however many they are.
SLOW_LINE_IN_THE_MODEL = 0.35  # Launching spreads over many lines, so none has this share of the host's loss.
SMALL_SHARED_MEMORY = 1024 * MIB  # a container gets 64 MiB unless it asks, and workers then die
