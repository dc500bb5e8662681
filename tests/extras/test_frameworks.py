"""The examples under torchrun, and what the frameworks ask of a loader."""

import re

import pytest
import torch
from support import ROOT, ordered_loader, torchrun, write_photos
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
)
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import stoker
from stoker import integrations

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """53 to train on and 13 held out, which no number of ranks or batch size divides."""
    return write_photos(tmp_path_factory.mktemp("photos"), 66)


def scores(result):
    return re.findall(r"^(\d+) of (\d+) right$", result.stdout, re.MULTILINE)


def assert_same_weights(output):
    unbroken, resumed = (torch.load(output / run / "weights.pt") for run in ("unbroken", "resumed"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def score_alone(folder, output, monkeypatch):
    """On one rank, where DataLoader has to agree."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    import common

    model = common.make_model(3)
    untrained = model[0].weight.clone()
    model.load_state_dict(torch.load(output / "unbroken/weights.pt"))
    assert not torch.equal(model[0].weight, untrained)
    held_out = common.open_parts(folder)[1]
    ((images, labels),) = DataLoader(held_out, 99)
    torch.testing.assert_close(
        list(stoker.Loader(held_out, 99, distributed=True)), [[images, labels]]
    )
    return str((model(images).argmax(1) == labels).sum().item()), str(len(labels))


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "kill_at"), [(2, 11), (3, 9)])
def test_ddp_killed_mid_epoch_ends_with_the_same_weights(
    folder, tmp_path, monkeypatch, ranks, kill_at
):
    killed = torchrun(
        ranks, "example.py", "ddp", folder, tmp_path, "unbroken", f"kill:{kill_at}", "resumed"
    )
    assert "SIGKILL" in killed.stderr
    state = torch.load(tmp_path / "resumed/checkpoint.pt")["loader"]
    assert (state["epoch"], 0 < state["position"] < 53) == (1, True)

    resumed = torchrun(ranks, "example.py", "ddp", folder, tmp_path, "resumed")
    assert resumed.returncode == 0, resumed.stderr
    assert_same_weights(tmp_path)
    assert scores(killed) == scores(resumed) == [score_alone(folder, tmp_path, monkeypatch)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lightning", "accelerate", "trainer"])
def test_each_framework_trains_saves_and_resumes_on_two_ranks(folder, tmp_path, monkeypatch, name):
    # Inside the first epoch, just after its end, and just after the second's last batch.
    breaks = [action for count in (4, 7, 7) for action in (f"fail:{count}", "resumed")]
    result = torchrun(2, "example.py", name, folder, tmp_path, "unbroken", *breaks, "resumed")
    assert result.returncode == 0, result.stderr
    assert_same_weights(tmp_path)
    assert scores(result) == [score_alone(folder, tmp_path, monkeypatch)] * 2


def lightning_batches(loader, checkpoint=None, callbacks=(), **options):
    import lightning

    class Recorder(lightning.LightningModule):
        def configure_optimizers(self):
            return torch.optim.SGD([torch.nn.Parameter(torch.ones(()))], 0.1)

        def training_step(self, batch):
            seen.append(batch.tolist())

    seen, quiet = [], {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saving = {"callbacks": list(callbacks), "enable_checkpointing": bool(callbacks)}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, **saving, **quiet, **options)
    trainer.fit(Recorder(), loader, ckpt_path=checkpoint)
    return seen


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        lambda: {"shuffle": True},
        lambda: {"sampler": DistributedSampler(range(12), 1, 0)},
        lambda: {"sampler": WeightedRandomSampler([1] * 12, 12)},
        lambda: {"sampler": RandomSampler(range(12))},
    ],
)
def test_lightning_resumes_from_every_kind_of_checkpoint(tmp_path, options):
    from lightning.pytorch.callbacks import ModelCheckpoint

    by_step = ModelCheckpoint(tmp_path, "a-{step}", save_top_k=-1, every_n_train_steps=1)
    by_epoch = ModelCheckpoint(tmp_path, "b-{step}", save_top_k=-1)
    unbroken = lightning_batches(
        stoker.Loader(range(12), 4, seed=0, **options()), None, [by_step, by_epoch]
    )
    assert len(set(map(tuple, unbroken))) == 9
    checkpoints = list(tmp_path.glob("*.ckpt"))
    assert len(checkpoints) == 12
    for checkpoint in checkpoints:
        # At an epoch's end Lightning loads no state, so the seed has to be the same.
        seed = 0 if checkpoint.name.startswith("b") else 1
        resumed = lightning_batches(stoker.Loader(range(12), 4, seed=seed, **options()), checkpoint)
        assert resumed == unbroken[int(checkpoint.stem.split("=")[1]) :], checkpoint.name


@pytest.mark.slow
def test_lightning_runs_and_resumes_whole_epochs_of_a_blend_in_buckets(photos, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    def make(seed):
        sums = {"batch_hook": lambda batch: batch[0].sum((1, 2, 3))}
        return ordered_loader("blend in buckets", photos, seed=seed, **sums)

    by_step = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    unbroken, alone = lightning_batches(make(0), None, [by_step]), make(0)
    assert unbroken == [batch.tolist() for _ in range(3) for batch in alone]
    for step in (2, len(alone), len(alone) + 3):
        assert lightning_batches(make(1), tmp_path / f"step={step}.ckpt") == unbroken[step:]


@pytest.mark.parametrize("is_prefetched", [False, True])
def test_lightning_checkpoints_a_stream_with_no_length(tmp_path, is_prefetched):
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(torch.randperm(20))

    def make():
        loader = stoker.Loader(Stream(), 7, seed=0)
        return stoker.prefetch(loader, "cpu") if is_prefetched else loader

    by_step = ModelCheckpoint(tmp_path, "a-{step}", save_top_k=-1, every_n_train_steps=1)
    by_epoch = ModelCheckpoint(tmp_path, "b-{step}", save_top_k=-1)
    unbroken = lightning_batches(make(), None, [by_step, by_epoch])
    assert len(set(map(tuple, unbroken))) == 9
    for name in ("a-step=1", "a-step=2", "a-step=3", "a-step=5", "b-step=3"):
        resumed = lightning_batches(make(), tmp_path / f"{name}.ckpt")
        assert resumed == unbroken[int(name[-1]) :], name


def test_lightning_overfits_on_one_batch_of_a_loader_that_shuffles():
    loader = stoker.Loader(range(12), 4, True, seed=0)
    assert lightning_batches(loader, overfit_batches=1) == [[0, 1, 2, 3]] * 3
    assert next(iter(loader)).tolist() != [0, 1, 2, 3]


@pytest.mark.slow
def test_lightning_logs_the_exact_mean_of_unequal_ranks():
    result = torchrun(2, "lightning_mean.py")
    assert result.stdout.count("all is well") == 2, result.stderr


def test_accelerate_steps_at_an_epochs_end_and_leaves_out_padding():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    loader = integrations.prepare(accelerator, stoker.Loader(range(5), distributed=(1, 2)))
    syncs, gathered = [], []
    for batch in loader:
        with accelerator.accumulate():
            syncs.append(accelerator.sync_gradients)
        gathered += integrations.gather_for_metrics(accelerator, loader, {"n": batch})["n"].tolist()
    assert (syncs, gathered, len(loader)) == ([False, True, True], [1, 3], 3)


@pytest.mark.parametrize("drop_last", [False, True])
def test_accelerate_saves_and_ends_an_epoch_of_a_blend_in_buckets(photos, tmp_path, drop_last):
    from accelerate import Accelerator

    def start():
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=99)
        loader = ordered_loader("blend in buckets", photos, drop_last=drop_last)
        return accelerator, integrations.prepare(accelerator, loader)

    (accelerator, loader), syncs, seen = start(), [], []
    for step, batch in enumerate(loader):
        with accelerator.accumulate():
            syncs.append(accelerator.sync_gradients)
        seen.append(batch)
        if step == 0:
            accelerator.save_state(tmp_path)
    assert syncs == [False] * (len(loader) - 1) + [True]
    accelerator, loader = start()
    accelerator.load_state(tmp_path)
    torch.testing.assert_close(list(loader), seen[1:])


def test_the_trainer_takes_a_dataset_of_dicts(tmp_path):
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, features, labels):
            return {"loss": labels.mean(), "logits": features}

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(rows)

    rows = [{"features": [i, 0.5], "label": float(i), "path": "unused"} for i in range(7)]
    arguments = TrainingArguments(tmp_path, per_device_eval_batch_size=3, use_cpu=True)
    trainer = type("Mine", (integrations.TrainerMixin, Trainer), {})(Model(1, 1), arguments)
    stock = Trainer(Model(1, 1), arguments)
    for dataset in (rows, Stream()):
        batches = (list(each.get_test_dataloader(dataset)) for each in (trainer, stock))
        torch.testing.assert_close(*batches)
    assert isinstance(trainer.get_test_dataloader(Stream()), DataLoader)
    found = trainer.predict(rows)
    assert (found.predictions[:, 0].tolist(), found.metrics["test_loss"]) == (list(range(7)), 3)


def test_what_timms_training_script_touches(photos):
    from timm.data import Mixup

    mix = Mixup(num_classes=3)
    loader = stoker.Loader(
        ImageFolder(photos, T.Compose([T.CenterCrop(8), T.ToTensor()])), 4, True, mix=mix
    )
    loader.sampler.set_epoch(5)
    assert (loader.epoch, len(loader.dataset), len(loader.sampler), len(loader.batch_sampler)) == (
        5,
        23,
        23,
        6,
    )
    assert loader.batch_sampler.sampler is loader.sampler
    assert loader.mixup_enabled
    loader.mixup_enabled = False
    assert not mix.mixup_enabled
