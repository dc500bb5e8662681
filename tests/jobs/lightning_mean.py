"""Two ranks with 19 and 18 samples log the mean of all 37."""

import lightning
import pytest
import torch

import stoker


class Logging(lightning.LightningModule):
    def validation_step(self, batch):
        self.log("mean", batch.mean(), sync_dist=True, batch_size=len(batch))


quiet = {"logger": False, "enable_progress_bar": False}
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **quiet)
loader = stoker.Loader(torch.arange(37.0), 8, distributed=True)
assert trainer.validate(Logging(), loader, verbose=False)[0]["mean"] == pytest.approx(18)
print("all is well")
