"""Tells a bad file from a host that does not see it, whose samples must never be skipped."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from stoker._base.errors import DataError, WorkersStopped, cause_of, printable
from stoker._sources.field_files import local_paths
from stoker._sources.source_set import SourceSet
from stoker._sources.stored import Stored
from stoker._storage.cache.folder import cache_folder

_MAX_CAUSES = 10


class FilesDiffer(WorkersStopped, DataError):
    """An actor's host has other files than the consumer's. The batch is not given up."""


class FileStatus(NamedTuple):
    """What one host sees of a file."""

    path: str
    is_dated: bool  # A container has to have the same time on both hosts.
    is_readable: bool
    finding: str

    @classmethod
    def of(cls, path: str, is_dated: bool = False) -> "FileStatus":
        try:
            status = os.stat(path)
        except (OSError, ValueError) as error:
            return cls(path, is_dated, False, cause_of(error))
        if not os.access(path, os.R_OK):
            return cls(path, is_dated, False, "no permission to read it")
        finding = "a folder" if os.path.isdir(path) else f"{status.st_size:,} bytes"
        return cls(path, is_dated, True, finding + f" of time {status.st_mtime_ns}" * is_dated)


def of_samples(source_set: SourceSet, indices: Iterable[Any]) -> list[FileStatus]:
    files = {file for index in indices for file in _files(source_set, index)}
    return [FileStatus.of(*file) for file in sorted(files)]


def of_error(error: BaseException | None) -> list[FileStatus]:
    """Returns the status of the files that an error and its causes name."""
    found = []
    for _ in range(_MAX_CAUSES):
        if isinstance(error, OSError) and isinstance(error.filename, str | bytes | os.PathLike):
            found.append(FileStatus.of(os.fsdecode(error.filename)))
        error = None if error is None else error.__cause__ or error.__context__
    return found


def compare(statuses: Iterable[FileStatus], actor: str) -> None:
    """Runs on the consumer's host. A file that cannot be read here either is a bad sample."""
    for theirs in statuses:
        ours = FileStatus.of(theirs.path, theirs.is_dated)
        if ours.is_readable and ours != theirs:
            raise FilesDiffer(
                f"{actor} does not see {printable(ours.path)} as this host does: there, "
                f"{theirs.finding}; here, {ours.finding}. {_remedy(ours.path)}"
            )


def _files(source_set: SourceSet, index: Any) -> Iterator[tuple[str, bool]]:
    with contextlib.suppress(IndexError, TypeError, ValueError):  # It may be no index at all.
        source, row = source_set.locate([index]).place(0)
        if isinstance(source, Stored) and not source.is_remote:
            record_batch = source.record_batch([row])
            if blobs := getattr(record_batch, "files", None):
                yield blobs[0].path, blobs[0].stamp > 0
            else:
                yield os.fsdecode(record_batch.paths[0]), False
            for path in local_paths(record_batch.targets[0]):
                yield os.fsdecode(path), False


def _remedy(path: str) -> str:
    if path.startswith(os.path.join(cache_folder(""), "")):
        return "The data was unpacked there, so STOKER_CACHE_DIR has to be a shared folder"
    return "Every actor needs the same files at the same paths, or a URL"
