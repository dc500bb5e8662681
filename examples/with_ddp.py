"""DistributedDataParallel. Kill it at any point and run it again: the weights come out the same.

Usage: torchrun --nproc-per-node 2 examples/with_ddp.py FOLDER OUTPUT
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from common import BATCH_SIZE, EPOCHS, make_model, make_optimizer, open_parts
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import stoker

SAVE_EVERY = 2  # steps


def train(model: torch.nn.Module, loader: stoker.Loader, checkpoint: Path) -> None:
    optimizer = make_optimizer(model)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)
    # Otherwise DDP regroups its gradients after a process's first step. On three or more ranks
    # that changes the order of their sums, and so the last bits of a resumed run.
    parallel = DistributedDataParallel(model, find_unused_parameters=True)
    for _ in range(loader.epoch, EPOCHS):
        for step, (images, labels) in enumerate(loader, 1):
            optimizer.zero_grad()
            cross_entropy(parallel(images), labels).backward()
            optimizer.step()
            if step % SAVE_EVERY == 0 and dist.get_rank() == 0:  # All ranks have the same state.
                unfinished = checkpoint.with_suffix(".part")
                torch.save({name: part.state_dict() for name, part in parts.items()}, unfinished)
                unfinished.replace(checkpoint)


@torch.no_grad()
def evaluate(model: torch.nn.Module, loader: stoker.Loader) -> list[int]:
    """Summed counts give the same accuracy on any number of ranks."""
    counts = torch.zeros(2, dtype=torch.int64)
    for images, labels in loader:
        right = (model(images).argmax(1) == labels)[: len(labels) - loader.padding]
        counts += torch.tensor([right.sum(), len(right)])
    dist.all_reduce(counts)
    return counts.tolist()


def main(folder: str, output: Path) -> None:
    output.mkdir(parents=True, exist_ok=True)
    training, held_out = open_parts(folder)
    model = make_model(len(training.classes))
    loader = stoker.Loader(training, BATCH_SIZE, shuffle=True, distributed=True)
    train(model, loader, output / "checkpoint.pt")
    right, seen = evaluate(model, stoker.Loader(held_out, BATCH_SIZE, distributed=True))
    if dist.get_rank() == 0:
        torch.save(model.state_dict(), output / "weights.pt")
        print(f"{right} of {seen} right")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(sys.argv[1], Path(sys.argv[2]))
    dist.destroy_process_group()
