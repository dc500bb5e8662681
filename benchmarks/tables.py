"""DataFrames, Hugging Face datasets and captioned shards beside DataLoader; and ten million rows.

Usage: python benchmarks/tables.py FOLDER [--parts NAME ...] [--workers N] [--rounds N] [--cpu]

The work is a random crop, a flip and normalising. DataLoader runs the code that people write for
each kind of data, with persistent workers. With --cpu, every loader runs in this process and is
timed in CPU time, which other work on the machine disturbs much less.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from PIL import Image
from standard import TRAIN_FLOAT, list_samples
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import Compose

import stoker
from stoker._cli.timing import empty_cache, medians

BATCH_SIZE, IMAGES, SHARDS = 64, 768, 8
TRANSFORM = Compose(TRAIN_FLOAT.steps)
WORDS = "a the small old red dog bird photographer sitting standing near on wooden bench river"

# The first loader is the one that the others are compared with.
Comparison = dict[str, Iterable[Any]]


class Rows(Dataset):
    def __init__(self, frame: Any) -> None:
        self.frame = frame

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        row = self.frame.iloc[index]
        return TRANSFORM(Image.open(row["path"]).convert("RGB")), row["label"]


def theirs(dataset: Any, workers: int, shuffle: bool = True) -> DataLoader:
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    return DataLoader(dataset, BATCH_SIZE, shuffle, **options)


def ours(dataset: Any, workers: int, **options: Any) -> stoker.Loader:
    usual = {"transform": TRANSFORM, "num_workers": workers, "persistent_workers": workers > 0}
    return stoker.Loader(dataset, BATCH_SIZE, True, **usual | options)


def data_frames(samples: list[Any], _: Path, arguments: argparse.Namespace) -> Comparison:
    import pandas as pd

    frame, workers = pd.DataFrame(samples, columns=["path", "label"]), arguments.workers
    return {
        "DataLoader over a Dataset that reads a DataFrame": theirs(Rows(frame), workers),
        "`stoker.open(frame)`": ours(stoker.open(frame), workers),
    }


def transform_rows(rows: dict[str, Any]) -> dict[str, Any]:
    pixels = [TRANSFORM(image.convert("RGB")) for image in rows["image"]]
    return {"pixel_values": pixels, "label": rows["label"]}


def hugging_face(samples: list[Any], scratch: Path, arguments: argparse.Namespace) -> Comparison:
    import datasets
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, pixel_values: torch.Tensor, labels: torch.Tensor) -> None:
            raise NotImplementedError("only the loader runs")

    class Transforming(stoker.integrations.TrainerMixin, Trainer):
        def make_loader(self, dataset: Any, training: bool) -> stoker.Loader:
            return super().make_loader(dataset, training, transform=TRANSFORM, num_workers=workers)

    datasets.disable_progress_bars()
    paths, labels = zip(*samples, strict=True)
    columns = {"image": [Path(path).read_bytes() for path in paths], "label": labels}
    in_memory = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    in_memory.save_to_disk(scratch / "saved")
    mapped, workers = datasets.load_from_disk(scratch / "saved"), arguments.workers
    settings = TrainingArguments(scratch, per_device_train_batch_size=BATCH_SIZE, use_cpu=True)
    trainer = Transforming(Model(1, 1), settings, train_dataset=mapped)
    return {
        "DataLoader over `with_transform`": theirs(mapped.with_transform(transform_rows), workers),
        "`stoker.open(dataset)`, on disk": ours(stoker.open(mapped), workers),
        "`stoker.open(dataset)`, in memory": ours(stoker.open(in_memory), workers),
        "`Loader(dataset, transform=...)`": ours(mapped, workers),
        "the same, through the Trainer": trainer.get_train_dataloader(),
    }


def tokens(tokenizer: Any, text: str | list[str]) -> torch.Tensor:
    found = tokenizer(
        text, padding="max_length", max_length=77, truncation=True, return_tensors="pt"
    )
    return found["input_ids"][0] if isinstance(text, str) else found["input_ids"]


def captions(samples: list[Any], scratch: Path, arguments: argparse.Namespace) -> Comparison:
    import webdataset
    from transformers import AutoTokenizer

    rng, words = random.Random(0), WORDS.split()
    shards = [str(scratch / f"shard-{number}.tar") for number in range(SHARDS)]
    for number, shard in enumerate(shards):
        with webdataset.TarWriter(shard) as writer:
            for key, (path, _) in enumerate(samples[number::SHARDS]):
                text = " ".join(rng.choices(words, k=rng.randint(6, 24)))
                writer.write({"__key__": str(key), "jpg": Path(path).read_bytes(), "txt": text})
    tokenize = partial(tokens, AutoTokenizer.from_pretrained(arguments.tokenizer))
    stream = webdataset.WebDataset(shards, shardshuffle=SHARDS).shuffle(100).decode("pil")
    stream = stream.to_tuple("jpg", "txt").map_tuple(TRANSFORM, tokenize)
    source, workers = stoker.open(shards), arguments.workers
    return {
        "DataLoader over webdataset, with a tokenizer": theirs(stream, workers, shuffle=False),
        "the tokenizer as `target_transform`": ours(source, workers, target_transform=tokenize),
        "the tokenizer in `batch_hook`": ours(
            source, workers, batch_hook=lambda batch: [batch[0], tokenize(batch[1])]
        ),
        "no tokenizer": ours(source, workers),
    }


def rate(loader: Iterable[Any], clock: Callable[[], float], least: float) -> float:
    """Measures images a second over whole epochs. What was made ahead is used up first."""
    for _ in loader if least and not isinstance(loader, DataLoader) else ():
        pass
    start = clock()
    for epochs in itertools.count(1):
        for _ in loader:
            pass
        if clock() - start >= least:
            return epochs * IMAGES / (clock() - start)


def compare(loaders: Comparison, arguments: argparse.Namespace) -> None:
    clock, least = (time.process_time, 0) if arguments.cpu else (time.perf_counter, 0.5)
    for loader in loaders.values():
        rate(loader, clock, 0)
    each = {name: partial(rate, loader, clock, least) for name, loader in loaders.items()}
    rates = medians(each, arguments.rounds)
    for name, own in rates.items():
        print(f"| {name} | {own:,.0f} | {own / next(iter(rates.values())):.2f}x |", flush=True)


def long_table(form: str, rows: int) -> Any:
    """Makes paths as long as ImageNet's, which name 1,000 files over again, and their classes."""
    import pyarrow as pa

    numbers = np.arange(rows) % 1000
    columns = {
        "path": pa.array([f"train/n{n:08}/n{n:08}_10026.JPEG" for n in range(1000)]).take(numbers),
        "label": pa.array([f"n{n:08}" for n in range(1000)]).take(numbers),
    }
    table = pa.table(columns | ({"label": numbers} if "numbers" in form else {}))
    if "Hugging Face" in form:
        import datasets

        return datasets.Dataset(table, fingerprint="long").shuffle(0)
    if "Polars" in form:
        import polars

        return polars.from_arrow(table)
    if "URLs" in form:
        frame = table.to_pandas()
        return frame.assign(path="http://127.0.0.1/" + frame["path"])
    if "lists" in form:
        return [column.to_numpy().tolist() for column in table.columns]
    return table.to_pandas().astype(object) if "objects" in form else table.to_pandas()


def open_long_table(form: str, rows: int, folder: Path) -> None:
    """Runs in a process of its own, so that one form's peak does not hide another's."""
    import pyarrow as pa

    table, open_table, files = long_table(form, rows), stoker.open, stoker.sources.Files
    pa.default_memory_pool().release_unused()
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before, start, cpu = (
        psutil.Process().memory_info().rss,
        time.perf_counter(),
        time.process_time(),
    )
    source = files(*table, root=folder) if "lists" in form else open_table(table, root=folder)
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    growth = "" if source.is_remote else f"{worker_growth(source) / 1e6:+.1f}"
    memory = f"{(peak - before) / 1e6:,.0f} | {growth}"
    print(f"| {form} | {seconds:.1f} ({cpu:.1f} of CPU) | {memory} |", flush=True)


def worker_growth(source: Any) -> int:
    """Returns what a worker's own memory gains over 25,600 rows from all over the table."""
    # A target_transform makes the workers processes.
    with stoker.Loader(source, 256, True, num_workers=2, target_transform=int) as loader:
        batches, used = iter(loader), []
        for steps in (40, 100):
            for _ in range(steps):
                next(batches)
            used.append(max(own.memory_full_info().uss for own in psutil.Process().children()))
    return used[1] - used[0]


def long_tables(scratch: Path, arguments: argparse.Namespace) -> None:
    for number in range(1000):
        (folder := scratch / f"train/n{number:08}").mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(folder / f"n{number:08}_10026.JPEG")
    print(f"\n| {arguments.rows:,} rows | Seconds to open | Peak MB | A worker's growth, MB |")
    print("|---|--:|--:|--:|", flush=True)
    for form in arguments.forms:
        options = {"target": open_long_table, "args": (form, arguments.rows, scratch)}
        (process := multiprocessing.get_context("fork").Process(**options)).start()
        process.join()
        if process.exitcode:
            raise SystemExit(f"{form} has failed")


COMPARISONS = {"frames": data_frames, "huggingface": hugging_face, "captions": captions}
FORMS = ["pandas, numbers", "pandas, names", "pandas, objects", "pandas, URLs", "Polars, names"]
FORMS += ["Hugging Face, shuffled, numbers", "`Files` of two lists, numbers"]


def main() -> None:
    parser, parts = argparse.ArgumentParser(description=__doc__), [*COMPARISONS, "long"]
    parser.add_argument("folder", type=Path, help="a folder of class folders")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--cpu", action="store_true", help="images a CPU second, with no workers")
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
    parser.add_argument("--rows", type=int, default=10_000_000, help="of the long tables")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS, metavar="FORM")
    arguments = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # As in a worker, which has been forked.
    if arguments.cpu:
        arguments.workers = 0
        torch.set_num_threads(1)
    samples = list(itertools.islice(itertools.cycle(list_samples(arguments.folder)), IMAGES))
    with empty_cache(), tempfile.TemporaryDirectory() as scratch:
        if "long" in arguments.parts:  # It comes first, since it forks.
            long_tables(Path(scratch), arguments)
        print(f"\n| Loader | Images a {'CPU ' * arguments.cpu}second | Ratio |\n|---|--:|--:|")
        for part in filter(COMPARISONS.get, arguments.parts):
            compare(COMPARISONS[part](samples, Path(scratch), arguments), arguments)


if __name__ == "__main__":
    main()
