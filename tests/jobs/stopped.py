"""Runs train_imagenet.py unbroken; then until it is stopped in some step; then to its end.

Usage: stopped.py STEP DATA OUTPUT FLAG...

One job does all three, since starting a job takes far longer than training.
"""

import contextlib
import itertools
import runpy
import shutil
import sys
from pathlib import Path

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/train_imagenet.py"


def train(name):
    sys.argv[1:] = [data, f"{output}/{name}", *flags]
    with contextlib.suppress(InterruptedError):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    dist.barrier()


def count_step(*_):
    if next(steps) == int(last_step):
        raise InterruptedError


last_step, data, output, *flags = sys.argv[1:]
start_group, end_group = dist.init_process_group, dist.destroy_process_group
dist.init_process_group = lambda backend: dist.is_initialized() or start_group(backend)
dist.destroy_process_group = lambda: None

train("unbroken")
steps = itertools.count(1)
with register_optimizer_step_post_hook(count_step):
    train("resumed")
if dist.get_rank() == 0:
    shutil.copytree(f"{output}/resumed", f"{output}/stopped")
train("resumed")
end_group()
