"""Says in words how a loader makes its batches, and why any part is slow."""

from stoker.cache.index import index_folder
from stoker.engine.work import Work
from stoker.errors import printable
from stoker.sources.folder import Folder
from stoker.sources.source import FileSource
from stoker.sources.torchvision import why_not_a_source


def explain_work(work: Work, seed: int, index_problem: str) -> str:
    schedule = work.schedule
    order = "shuffled" if schedule.shuffle else "in sequence"
    rows = [
        ("data", _data(work)),
        ("order", f"{order}, seed {seed}, {len(schedule):,} batches of {schedule.batch_size}"),
    ]
    if work.source is not None:
        kept = f"not being kept: {index_problem}" if index_problem else "kept"
        rows += [
            ("decoding", "native for baseline JPEG, only the blocks under the crop"),
            ("", "Pillow for other images; 16-bit grey is scaled to 8 bits, where Pillow clips"),
            ("index", f"in {printable(index_folder())}, {kept}"),
        ]
    rows += [("" if i else "transform", line) for i, line in enumerate(_steps(work))]
    rows += [("output", _output(work)), ("engine", _engine(work))]
    return "\n".join(f"{title:<10} {text}" for title, text in rows)


def _data(work: Work) -> str:
    samples = f"{work.schedule.size:,} samples"
    if work.source is None:
        return f"{samples}, made in Python: {why_not_a_source(work.dataset)}"
    if isinstance(work.source, FileSource):
        hidden = work.source.hidden if isinstance(work.source, Folder) else 0
        ignored = f" ({hidden:,} hidden files and folders ignored)" if hidden else ""
        return f"{samples} in {printable(work.source.root)}{ignored}"
    return f"{samples} from {type(work.dataset).__name__}.record"


def _steps(work: Work) -> list[str]:
    lines = [
        f"{printable(verdict.step)}: {'native' if verdict.native else 'Python'}"
        + (f" ({verdict.remark})" if verdict.remark else "")
        for verdict in work.plan.verdicts
    ]
    if work.target_transform is not None:
        lines.append("target_transform: Python")
    return lines


def _output(work: Work) -> str:
    native = work.plan.native
    if native.stacked and native.size:
        layout = "channels-last" if native.channels_last else "contiguous"
        dtype = str(native.dtype).removeprefix("torch.")
        return f"3 x {native.size[0]} x {native.size[1]} {dtype}, {layout}, written in place"
    if work.output.collate_fn is not None:
        return "collated by collate_fn"
    if work.source is None or work.plan.rest:
        return "collated after the Python steps"
    return "stacked afterwards, since the size depends on the image"


def _engine(work: Work) -> str:
    if work.source is None:
        return "the caller's thread"
    if work.workers == 0:
        return f"{work.simd} kernels on the caller's thread"
    ahead = f"{work.simd} kernels on {work.workers} thread(s), {work.depth} batches ahead"
    return f"{ahead}; Python steps run on the caller's thread" if work.plan.rest else ahead
