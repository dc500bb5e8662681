"""SPDL's threads, with FFmpeg decoding and resizing. It has no augmentations of its own."""

import random
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import spdl.io
import torch
from recipes import Batch, Epochs
from spdl.pipeline import PipelineBuilder

from rivals.job import MEAN, SIDE, STD, Job, centre_crop, random_box


def _filters(job: Job, columns: int, rows: int) -> list[str]:
    if job.workload == "W2":
        (width, height), (left, top) = centre_crop(columns, rows)
        # Cropping before the conversion would round the corner to whole chroma samples.
        scale = f"scale=w={width}:h={height}:flags=bilinear"
        return [scale, "format=rgb24", f"crop=x={left}:y={top}:w={SIDE}:h={SIDE}"]
    crop = "crop=x={}:y={}:w={}:h={}".format(*random_box(columns, rows))
    flip = ["hflip"] if random.getrandbits(1) else []
    return [crop, f"scale=w={SIDE}:h={SIDE}:flags=bilinear", *flip, "format=rgb24"]


def _load(job: Job, sample: tuple[str, int]) -> tuple[Any, int]:
    path, label = sample
    packets = spdl.io.demux_image(path)
    filters = _filters(job, packets.codec.width, packets.codec.height)
    return spdl.io.decode_packets(packets, filter_desc=",".join(filters)), label


def _stack(job: Job, loaded: list[tuple[Any, int]]) -> Batch:
    frames, labels = zip(*loaded, strict=True)
    images = spdl.io.to_torch(spdl.io.convert_frames(list(frames)))
    if job.normalised:
        images = images.permute(0, 3, 1, 2).contiguous().float()
        images.sub_(torch.tensor(MEAN).view(3, 1, 1)).mul_(torch.tensor(1 / STD).view(3, 1, 1))
    return images, torch.tensor(labels)


def make(job: Job) -> Iterable[Any]:
    def epoch() -> Iterator[Batch]:
        order = random.sample(job.samples, len(job.samples)) if job.shuffle else job.samples
        builder = PipelineBuilder().add_source(order)
        output_order = "completion" if job.shuffle else "input"
        builder.pipe(partial(_load, job), concurrency=job.workers, output_order=output_order)
        builder.aggregate(job.batch_size).pipe(partial(_stack, job)).add_sink(2)
        pipeline = builder.build(num_threads=job.workers)
        with pipeline.auto_stop():
            yield from pipeline

    return Epochs(epoch)
