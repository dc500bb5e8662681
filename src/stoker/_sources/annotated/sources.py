"""The datasets of annotated trees, which are local files or the contents of a container."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

from stoker._base.errors import sample_error
from stoker._base.strings import Rows, Strings
from stoker._codecs import pillow
from stoker._sources.containers.container import Column, Container
from stoker._sources.folders.file_tree import ArchiveTree, FileTree, ListedTree, LocalTree
from stoker._sources.source import Record
from stoker._sources.stored import RecordBatch, Stored
from stoker._sources.tables.listed import FileList

if TYPE_CHECKING:
    from stoker._base.fields import Fields


class Targets(Column, Protocol):
    def plain(self, rows: Rows) -> list[Any]:
        """Returns the targets as numbers and text, from which a stored state knows them again."""


class Description(NamedTuple):
    format: str
    classes: list[str]
    fields: "Fields"
    remark: str
    is_relative: bool = False  # Whether its coordinates are fractions of the upright image.


@dataclass(frozen=True)
class FieldFiles:
    """A column of masks or of second images, each of which is a file in the tree."""

    paths: Strings
    make: Callable[[Any], Any]  # From a file to the field that stands for it.
    settings: str = ""  # All else that decides the field.
    root: str = ""

    def take(self, rows: Rows) -> list[Any]:
        root = os.fsencode(os.path.join(self.root, ""))
        return [self.make(root + path) for path in self.paths.take(rows)]

    def plain(self, rows: Rows) -> list[Any]:
        return [path + self.settings for path in self.paths.texts(rows)]


def upright_size(encoded: bytes, decoding: pillow.DecodeOptions) -> tuple[int, int]:
    """Returns an image's height and width once its EXIF orientation has been applied."""
    image = pillow.open_image(encoded, decoding)
    # Pillow gives a TIFF's size as it is upright.
    is_turned = image.format != "TIFF" and pillow.orientation(encoded, decoding) >= 5
    return image.size if is_turned else image.size[::-1]


class _Annotated(Stored):
    """What local and contained datasets share. They are listed by their paths in the tree."""

    def _describe(self, paths: Strings, targets: Targets, description: Description) -> None:
        self._relative_paths, self._annotations = paths, targets
        self.format, self.fields = description.format, description.fields
        self.upright = self._is_relative = description.is_relative

    def record(self, index: int) -> Record:
        record = super().record(index)
        if not self._is_relative:
            return record
        try:
            size = upright_size(bytes(record.image), self.decode_options(pillow.DecodeOptions()))
        except Exception as error:
            raise sample_error(index, record.name, error) from error
        return record._replace(target=record.target.in_pixels(size))

    def listing(self, rows: Sequence[int]) -> tuple[list[bytes], list[Any]]:
        return self._relative_paths.take(rows), self._annotations.plain(rows)


class AnnotatedFiles(_Annotated, FileList):
    def __init__(
        self, tree: LocalTree, paths: Strings, targets: Targets, description: Description
    ) -> None:
        super().__init__(tree.root.path, paths, targets, description.classes)
        self._describe(paths, targets, description)
        self._remark = description.remark

    def remark(self) -> str:
        return self._remark


class _FileTargets:
    """The column of a container whose targets are files, and also each value in that column.

    A container that is opened again compares its targets. These equal anything, since the files
    are compared in their own batch.
    """

    def take(self, rows: Rows) -> list[Any]:
        return [self] * len(rows)

    def __eq__(self, other: object) -> bool:
        return True


class AnnotatedContainer(_Annotated, Container):
    """Annotated images in an archive or on a server.

    If the targets are files, the container holds them after the images. They are then fetched,
    checked and found again in the same way as the images.
    """

    def __init__(
        self, tree: ListedTree, paths: Strings, targets: Targets, description: Description
    ) -> None:
        files, column = paths.texts(every := range(len(paths))), cast(Column, targets)
        if isinstance(targets, FieldFiles):
            files, column = files + targets.paths.texts(every), _FileTargets()
        place = tree.members.archive if isinstance(tree, ArchiveTree) else tree.root
        super().__init__(
            place, tree.contents(files), column, description.classes, remark=description.remark
        )
        self._describe(paths, targets, description)

    def __len__(self) -> int:
        return len(self._relative_paths)

    def record_batch(self, rows: Sequence[int], held: Sequence[bool] = ()) -> RecordBatch:
        batch = super().record_batch(rows, held)
        if isinstance(self._annotations, FieldFiles):
            from stoker._sources.field_files import FileInBatch

            files = super().record_batch([row + len(self) for row in rows])
            batch.targets = [
                self._annotations.make(FileInBatch(files, row)) for row in range(len(rows))
            ]
        return batch


AnnotatedSource = AnnotatedFiles | AnnotatedContainer


def source_of(
    tree: FileTree, paths: list[str], targets: Targets, description: Description
) -> AnnotatedSource:
    if isinstance(tree, ListedTree):
        return AnnotatedContainer(tree, Strings.of(paths), targets, description)
    assert isinstance(tree, LocalTree)
    tree.lister.save()
    return AnnotatedFiles(tree, Strings.of(paths), targets, description)
