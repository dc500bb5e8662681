"""Lightning needs no adapter. It saves and loads the loader's state, mid-epoch too.

Usage: python examples/with_lightning.py FOLDER OUTPUT, or the same under torchrun
"""

import os
import sys
from pathlib import Path

import lightning
import torch
from common import BATCH_SIZE, EPOCHS, make_model, make_optimizer, open_parts
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn.functional import cross_entropy

import stoker


class Classifier(lightning.LightningModule):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.model = make_model(classes)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return make_optimizer(self.model)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        return cross_entropy(self.model(images), labels)

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        images, labels = batch
        right = (self.model(images).argmax(1) == labels).sum()
        counts = {"right": right.float(), "seen": float(len(labels))}
        self.log_dict(counts, reduce_fx="sum", sync_dist=True, batch_size=1)


def main(folder: str, output: Path) -> None:
    training, held_out = open_parts(folder)
    module = Classifier(len(training.classes))
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=int(os.environ.get("WORLD_SIZE", "1")),
        max_epochs=EPOCHS,
        callbacks=[
            ModelCheckpoint(output, "latest", every_n_train_steps=2, enable_version_counter=False)
        ],
        logger=False,
        enable_progress_bar=False,
    )
    checkpoint = output / "latest.ckpt"
    trainer.fit(
        module,
        # From a checkpoint at an epoch's end Lightning restores only the epoch, hence the seed.
        stoker.Loader(training, BATCH_SIZE, shuffle=True, seed=0, distributed=True),
        stoker.Loader(held_out, BATCH_SIZE, distributed=True),
        ckpt_path=checkpoint if checkpoint.exists() else None,
    )
    if trainer.is_global_zero:
        torch.save(module.model.state_dict(), output / "weights.pt")
        print("{right:.0f} of {seen:.0f} right".format(**trainer.callback_metrics))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
