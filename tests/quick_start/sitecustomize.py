"""Lets each job in the tests start and end sooner, by not collecting torch's own objects, and end cleanly."""

import atexit
import gc
import sys
import time

gc.set_threshold(100_000)
atexit.register(gc.freeze)


@atexit.register
def let_autograd_finish():
    """Its GPU thread needs the GIL just after backward() returns, and aborts the job if Python has ended by then."""
    if getattr(sys.modules.get("torch.cuda"), "_initialized", False):
        time.sleep(0.1)
