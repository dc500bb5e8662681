"""Trains one of torchvision's models on a folder with train/ and val/, on GPUs if there are any.

Usage: torchrun --nproc-per-node 8 examples/train_imagenet.py imagenet runs/resnet50

Kill it at any point and run it again: it continues from the last checkpoint, in the middle of an
epoch. With deterministic kernels, as on CPUs, the weights come out the same to the last bit.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torchvision.models import get_model

from stoker import Loader, recipes


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("output", type=Path, help="the folder for checkpoint.pt")
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--recipe", default="imagenet", choices=recipes.NAMES)
    parser.add_argument("--resolution", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=90)
    parser.add_argument("--batch-size", type=int, default=128, help="for each rank")
    parser.add_argument("--lr", type=float, default=0.1, help="the peak, for 256 images a step")
    parser.add_argument("--save-every", type=int, default=500, help="steps")
    parser.add_argument("--pack", type=Path, help="a local folder to pack the data into")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def join_ranks() -> torch.device:
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl")
    return device


def save(parts: dict, checkpoint: Path) -> None:
    """The loader's state is equal on all ranks, so one of them saves for all."""
    if dist.get_rank() == 0:
        checkpoint.parent.mkdir(parents=True, exist_ok=True)
        with open(unfinished := checkpoint.with_suffix(".part"), "wb") as file:
            torch.save({name: part.state_dict() for name, part in parts.items()}, file)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(checkpoint)


@torch.no_grad()
def evaluate(model: torch.nn.Module, loader: Loader) -> list[int]:
    """Summed counts score each image once, on any number of ranks."""
    model.eval()
    counts = torch.zeros(2, dtype=torch.int64, device=loader.device)
    for images, labels in loader:
        right = (model(images).argmax(1) == labels)[: len(labels) - loader.padding]
        counts[0] += right.sum()
        counts[1] += len(right)
    dist.all_reduce(counts)
    return counts.tolist()


def main(args: argparse.Namespace, device: torch.device) -> None:
    training, validation, classes = recipes.get_loaders(
        args.data,
        args.batch_size,
        recipe=args.recipe,
        resolution=args.resolution,
        pack=args.pack,
        seed=args.seed,
        distributed=True,
        drop_last=True,
        device=device,
        channels_last=True,
    )
    torch.manual_seed(args.seed)
    model = get_model(args.model, num_classes=classes).to(device, memory_format=torch.channels_last)
    peak = args.lr * args.batch_size * dist.get_world_size() / 256
    optimizer = torch.optim.SGD(model.parameters(), peak, momentum=0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, peak, args.epochs * len(training), pct_start=0.05, cycle_momentum=False
    )
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": training}
    if (checkpoint := args.output / "checkpoint.pt").exists():
        for name, state in torch.load(checkpoint, "cpu").items():
            parts[name].load_state_dict(state)

    # Otherwise DDP regroups its gradients after a process's first step. On three or more ranks
    # that changes the order of their sums, and so the last bits of a resumed run.
    parallel = DistributedDataParallel(model, find_unused_parameters=True)
    for epoch in range(training.epoch, args.epochs):
        parallel.train()
        for images, labels in training:  # After a checkpoint, this starts where that was taken.
            step = schedule.last_epoch
            torch.manual_seed(hash((args.seed, step, dist.get_rank())))  # for dropout
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                loss = cross_entropy(parallel(images), labels, label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            if (step + 1) % args.save_every == 0:
                save(parts, checkpoint)
        save(parts, checkpoint)
        right, seen = evaluate(parallel, validation)
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: {right} of {seen} right ({right / seen:.2%})", flush=True)


if __name__ == "__main__":
    main(parse_arguments(), join_ranks())
    dist.destroy_process_group()
