"""Takes a third off the start and the end of each job in the tests, which is spent collecting torch's own objects."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
