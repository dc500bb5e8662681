"""Finds a table's column of images, and reads it as a source: by its paths, or from its bytes."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stoker._base.errors import ChoiceNeeded, NoImagesError, printable, some_of, unreadable
from stoker._base.strings import Strings
from stoker._base.urls import redacted
from stoker._sources.containers.container import Column
from stoker._sources.folders.layout import is_image
from stoker._sources.formats.text_table import search
from stoker._sources.tables import columns
from stoker._sources.tables.cells import as_path
from stoker._sources.tables.embedded import EmbeddedImages, EncodedCells
from stoker._sources.tables.frames import Frame, holds_encoded
from stoker._sources.tables.listed import (
    FileList,
    Picked,
    RemoteList,
    Root,
    are_urls,
    folder_of,
    listed_source,
)
from stoker._storage.location import Location

TableSource = FileList | RemoteList | EmbeddedImages

_REMEDY = "drop such rows"


@dataclass(frozen=True)
class ImageColumn:
    """A column of paths that start from `root`, or without that of image files as bytes."""

    frame: Frame
    column: int
    root: Root | None = None

    @classmethod
    def find(
        cls, frame: Frame, asked: object, roots: Sequence[Root], without: int | None = None
    ) -> "ImageColumn":
        """Chooses the column as a file list does. One that holds images comes before paths."""
        names = frame.table()
        every = [at for at in range(len(frame.names)) if at != without]
        chosen = every if asked is None else [names.column(asked)]
        probes = {at: frame.probes(frame.column(at)) for at in chosen}
        if encoded := {at: () for at in chosen if holds_encoded(probes[at])}:
            return cls(frame, columns.image_column(names, None, encoded))
        if asked is not None and not probes[chosen[0]]:
            frame.check_filled(chosen[0], frame.column(chosen[0]).nulls(), _REMEDY)
        texts = {at: list(map(as_path, own)) for at, own in probes.items() if _may_be_paths(own)}
        has_pictures = any(isinstance(own[0], Image.Image) for own in probes.values() if own)
        if not texts or (has_pictures and not any(map(is_image, chain(*texts.values())))):
            raise NoImagesError(
                f"{frame.place}: expected a column of paths, URLs or encoded images; found "
                + some_of(f"{frame.names[at]!r} ({_kind(probes[at])})" for at in chosen)
            )
        rows = [
            ["".join(texts.get(at, [])[row : row + 1]) for at in range(len(frame.names))]
            for row in range(max(map(len, texts.values())))
        ]
        root, _, found = search(frame.place, roots, {"": rows})
        assert isinstance(root, Root)
        return cls(frame, columns.image_column(names, None, found), root)

    def source(self, start: Location, targets: Column, classes: list[str]) -> TableSource:
        """`start` has the storage options for URLs. A null cell is an error."""
        cells = self.frame.column(self.column)
        if self.root is None:
            return self.encoded(start, targets, classes, allow_nulls=False)
        folder, paths = self.root.location, self.root.respelt(cells.paths())
        return self._listed(start, folder, paths, self.root.suffix, targets, classes)

    def encoded(
        self, start: Location, targets: Column, classes: list[str], allow_nulls: bool
    ) -> TableSource:
        """Reads bytes, or Hugging Face's structs of bytes and a path, of which one may be null."""
        frame, data, paths = self.frame, self.frame.column(self.column), None
        if isinstance(next(iter(frame.probes(data)), None), dict):
            data, paths = data.field("bytes"), data.field("path")
        is_loose = data.nulls()
        is_null = is_loose if paths is None else is_loose & paths.nulls()
        if not allow_nulls:
            frame.check_filled(self.column, is_null, _REMEDY)
        if paths is not None and frame.of_rows(is_loose & ~is_null).any():
            names = paths.paths()
            self._check_can_reach(names, is_loose)
            if frame.of_rows(is_loose & ~is_null).all():
                has_urls = b"://" in names.data
                source = self._listed(
                    start, None if has_urls else start, names, "", targets, classes
                )
                source.upright = True
                return source
            if b"://" in b" ".join(names.take(np.flatnonzero(is_loose))):
                raise unreadable(frame.place, "some of its images are bytes, and others are URLs")
        originals = None if paths is None else paths.compact()
        images = EncodedCells(data)
        return EmbeddedImages(frame.place, images, originals, frame.rows, targets, classes)

    def _check_can_reach(self, paths: Strings, is_loose: NDArray[np.bool_]) -> None:
        """`datasets` has paths of its own for files in archives and on the Hub."""
        if b"://" not in paths.data:
            return
        rows = np.flatnonzero(self.frame.of_rows(is_loose & ~are_urls(paths)))
        own = Picked(paths, self.frame.rows).take(rows)
        if found := next((path for path in own if b"://" in path), None):
            raise unreadable(
                self.frame.place,
                f"only `datasets` can open {printable(redacted(os.fsdecode(found)))}; pass the "
                "dataset to stoker.Loader as it is, or open a copy from save_to_disk",
            )

    def _listed(
        self,
        start: Location,
        folder: Location | None,
        paths: Strings,
        suffix: str,
        targets: Column,
        classes: list[str],
    ) -> FileList | RemoteList:
        frame = self.frame
        is_empty = paths.starts[1:] == paths.starts[:-1]
        frame.check_filled(self.column, is_empty, _REMEDY, "null or empty")
        picked = Picked(paths, frame.rows, os.fsencode(suffix))
        if folder is None and not (are := are_urls(picked)).all():
            raise ChoiceNeeded(
                f"{frame.place}, {frame.row_name(int(are.argmin()))}, column "
                f"{frame.names[self.column]!r}: expected an http, https, s3 or gs URL"
            )
        return listed_source(start, folder and folder_of(paths, folder), picked, targets, classes)


def _may_be_paths(cells: list[Any]) -> bool:
    kinds = (str, int, float, np.integer, os.PathLike)
    return bool(cells) and all(isinstance(c, kinds) and not isinstance(c, bool) for c in cells)


def _kind(cells: list[Any]) -> str:
    return type(cells[0]).__name__ if cells else "null"
