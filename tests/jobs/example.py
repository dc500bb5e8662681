"""Runs an example several times in one job, since starting a job takes far longer than training.

Usage: example.py NAME FOLDER OUTPUT ACTION...

Each action is a subfolder of OUTPUT to run in. "kill:N" and "fail:N" end the next run as it asks
for its Nth training batch.
"""

import contextlib
import os
import runpy
import signal
import sys
from pathlib import Path

import torch.distributed as dist

from stoker._loader.iterator import LoaderIterator

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
next_batch = LoaderIterator.__next__


class Interrupted(Exception):
    pass


def interrupt_at(how, count):
    left = [count]

    def counting(iterator):
        batch = next_batch(iterator)
        left[0] -= iterator._state.sampler.options.shuffle
        if left[0] == 0:
            LoaderIterator.__next__ = next_batch
            if dist.is_initialized():
                dist.barrier()  # Rank 0 has then finished saving.
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise Interrupted
        return batch

    LoaderIterator.__next__ = counting


name, folder, output, *actions = sys.argv[1:]
sys.path.insert(0, str(EXAMPLES))
start_group = dist.init_process_group
dist.init_process_group = lambda *a, **k: dist.is_initialized() or start_group(*a, **k)
dist.destroy_process_group = lambda: None
for action in actions:
    if ":" in action:
        interrupt_at(action.split(":")[0], int(action.split(":")[1]))
        continue
    sys.argv = [name, folder, f"{output}/{action}"]
    with contextlib.suppress(Interrupted):
        runpy.run_path(str(EXAMPLES / f"with_{name}.py"), run_name="__main__")
    if dist.is_initialized():
        dist.barrier()
