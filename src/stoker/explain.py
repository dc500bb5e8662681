"""Says in words how a loader makes its batches, and why any part is slow."""

from collections import Counter

from stoker.cache.index import index_folder
from stoker.engine.assembly import gathers_tensors
from stoker.engine.work import Work
from stoker.errors import printable
from stoker.plan.plan import Verdict
from stoker.sources.arrays import Arrays
from stoker.sources.folder import Folder
from stoker.sources.source import FileSource


def explain_work(work: Work, seed: int, index_problem: str) -> str:
    schedule = work.schedule
    order = "shuffled" if schedule.shuffle else "in sequence"
    rows = [
        ("data", _data(work)),
        ("order", f"{order}, seed {seed}, {len(schedule):,} batches of {schedule.batch_size}"),
    ]
    if work.source is not None and not isinstance(work.source, Arrays):
        kept = f"not being kept: {index_problem}" if index_problem else "kept"
        rows += [
            ("decoding", "native for baseline JPEG, only the blocks under the crop"),
            ("", "Pillow for other images; 16-bit grey is scaled to 8 bits, where Pillow clips"),
            ("index", f"in {printable(index_folder())}, {kept}"),
        ]
    rows += [("" if i else "transform", line) for i, line in enumerate(_steps(work))]
    rows += [("mix", _verdict(work.mix.verdict))] if work.mix else []
    rows += [("output", _output(work)), ("engine", _engine(work))]
    return "\n".join(f"{title:<10} {text}" for title, text in rows)


def _data(work: Work) -> str:
    samples = f"{work.schedule.size:,} samples"
    if gathers_tensors(work):
        return f"{samples} in tensors, gathered a batch at a time"
    if work.source is None:
        return f"{samples}, made in Python: {work.why_no_source}"
    if isinstance(work.source, Arrays):
        return f"{samples} in an array, read natively"
    if isinstance(work.source, FileSource):
        hidden = work.source.hidden if isinstance(work.source, Folder) else 0
        ignored = f" ({hidden:,} hidden files and folders ignored)" if hidden else ""
        return f"{samples} in {printable(work.source.root)}{ignored}"
    return f"{samples} from {type(work.dataset).__name__}.record"


def _verdict(verdict: Verdict) -> str:
    remark = f" ({printable(verdict.remark)})" if verdict.remark else ""
    return f"{printable(verdict.step)}: {'native' if verdict.native else 'Python'}{remark}"


def _steps(work: Work) -> list[str]:
    lines = [_verdict(verdict) for verdict in work.plan.verdicts]
    if work.target_transform is not None:
        lines.append("target_transform: Python")
    return lines


def _output(work: Work) -> str:
    if sizes := work.plan.stacked_sizes:
        kinds = Counter(
            f"{view.channels} x {height} x {width} {str(view.dtype).removeprefix('torch.')}"
            for view, (height, width) in zip(work.plan.program.views, sizes, strict=True)
        )
        views = ", ".join(f"{n} views of {kind}" if n > 1 else kind for kind, n in kinds.items())
        layout = "channels-last" if work.output.channels_last else "contiguous"
        return f"{views}, {layout}, written in place"
    if gathers_tensors(work):
        return "the rows of each tensor"
    if work.output.collate_fn is not None:
        return "collated by collate_fn"
    if work.source is None or work.plan.has_python_steps:
        return "collated after the Python steps"
    return "stacked afterwards, since the size depends on the image"


def _engine(work: Work) -> str:
    if work.source is None:
        return "the caller's thread"
    if work.workers == 0:
        return f"{work.simd} kernels on the caller's thread"
    ahead = f"{work.simd} kernels on {work.workers} thread(s), {work.depth} batches ahead"
    python = "; Python steps run on the caller's thread" if work.plan.has_python_steps else ""
    return ahead + python
