"""Ray Train, with batches made by actors elsewhere on the cluster. Run it again and it resumes.

FOLDER and OUTPUT have to be on a file system that all nodes share.

Usage: python examples/with_ray_train.py FOLDER OUTPUT [RANKS]
"""

import sys
import tempfile
from pathlib import Path

import common
import ray
import ray.train
import ray.train.torch
import torch
from torch.nn.functional import cross_entropy

import stoker


def open_data(folder: str) -> tuple:
    training, _ = common.open_parts(folder)
    return training, len(training.classes)


def train(config: dict) -> None:
    training, class_count = open_data(config["folder"])
    model = ray.train.torch.prepare_model(common.make_model(class_count))
    optimizer = common.make_optimizer(model)
    # It shares out the samples and moves the batches itself, so it needs no prepare_data_loader.
    loader = stoker.Loader(
        training,
        common.BATCH_SIZE,
        shuffle=True,
        seed=0,
        distributed=True,
        device=ray.train.torch.get_device(),
        executor=stoker.integrations.RayExecutor(actors=1, threads=1),
    )
    parts = {"model": getattr(model, "module", model), "optimizer": optimizer, "loader": loader}
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            for name, state in torch.load(Path(folder, "state.pt"), map_location="cpu").items():
                parts[name].load_state_dict(state)
    with loader:
        for epoch in range(loader.epoch, common.EPOCHS):
            for images, labels in loader:
                optimizer.zero_grad()
                loss = cross_entropy(model(images), labels)
                loss.backward()
                optimizer.step()
            report({"epoch": epoch, "loss": loss.item()}, parts)


def report(metrics: dict, parts: dict) -> None:
    """All ranks report. They have the same state, so one of them saves it."""
    if ray.train.get_context().get_world_rank() > 0:
        return ray.train.report(metrics)
    with tempfile.TemporaryDirectory() as folder:
        states = {name: part.state_dict() for name, part in parts.items()}
        torch.save(states, Path(folder, "state.pt"))
        ray.train.report(metrics, ray.train.Checkpoint.from_directory(folder))


def main(folder: Path, output: Path, ranks: int = 2) -> ray.train.Result:
    ray.cloudpickle.register_pickle_by_value(common)  # The other nodes may not have this folder.
    trainer = ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"folder": str(folder.resolve())},
        scaling_config=ray.train.ScalingConfig(num_workers=ranks),
        run_config=ray.train.RunConfig(
            name="stoker",
            storage_path=str(output.resolve()),
            failure_config=ray.train.FailureConfig(max_failures=2),
        ),
    )
    return trainer.fit()


if __name__ == "__main__":
    ray.init(address="auto")
    print(main(Path(sys.argv[1]), Path(sys.argv[2]), *map(int, sys.argv[3:])).metrics)
