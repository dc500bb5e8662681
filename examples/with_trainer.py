"""The transformers Trainer, with stoker's mixin.

Usage: python examples/with_trainer.py FOLDER OUTPUT, or the same under torchrun
"""

import sys
from pathlib import Path

import torch
from common import BATCH_SIZE, EPOCHS, make_model, open_parts
from torch.nn.functional import cross_entropy
from transformers import EvalPrediction, Trainer, TrainingArguments

from stoker.integrations import TrainerMixin


class StokerTrainer(TrainerMixin, Trainer):
    pass


class Classifier(torch.nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.model = make_model(classes)

    def forward(self, pixel_values: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        logits = self.model(pixel_values)
        return {"loss": cross_entropy(logits, labels), "logits": logits}


def count(found: EvalPrediction) -> dict[str, int]:
    right = found.predictions.argmax(1) == found.label_ids
    return {"right": right.sum(), "seen": len(right)}


def main(folder: str, output: Path) -> None:
    training, held_out = open_parts(folder)
    classifier = Classifier(len(training.classes))
    arguments = TrainingArguments(
        output,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH_SIZE,
        per_device_eval_batch_size=BATCH_SIZE,
        learning_rate=1e-3,
        save_steps=2,
        save_total_limit=2,
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = StokerTrainer(
        classifier, arguments, train_dataset=training, eval_dataset=held_out, compute_metrics=count
    )
    trainer.train(resume_from_checkpoint=any(output.glob("checkpoint-*")))
    metrics = trainer.evaluate()
    if trainer.is_world_process_zero():
        torch.save(classifier.model.state_dict(), output / "weights.pt")
        print("{eval_right} of {eval_seen} right".format(**metrics))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
