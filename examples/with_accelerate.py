"""Accelerate, with stoker's own `prepare` and `gather_for_metrics` for the loaders.

Usage: python examples/with_accelerate.py FOLDER OUTPUT, or the same under accelerate launch
"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from common import BATCH_SIZE, EPOCHS, make_model, make_optimizer, open_parts
from torch.nn.functional import cross_entropy

import stoker
from stoker.integrations import gather_for_metrics, prepare


def main(folder: str, output: Path) -> None:
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    training, held_out = open_parts(folder)
    plain_model = make_model(len(training.classes))
    model, optimizer = accelerator.prepare(plain_model, make_optimizer(plain_model))
    loader = prepare(
        accelerator, stoker.Loader(training, BATCH_SIZE, shuffle=True, distributed=True)
    )
    evaluation = prepare(accelerator, stoker.Loader(held_out, BATCH_SIZE, distributed=True))

    checkpoint = output / "checkpoint"
    if checkpoint.exists():
        accelerator.load_state(checkpoint)
    for _ in range(loader.epoch, EPOCHS):
        for images, labels in loader:
            with accelerator.accumulate(model):
                accelerator.backward(cross_entropy(model(images), labels))
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                accelerator.save_state(checkpoint)

    with torch.no_grad():
        right = torch.cat(
            [
                gather_for_metrics(accelerator, evaluation, plain_model(images).argmax(1) == labels)
                for images, labels in evaluation
            ]
        )
    if accelerator.is_main_process:
        torch.save(plain_model.state_dict(), output / "weights.pt")
        print(f"{right.sum()} of {len(right)} right")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
