"""Sources whose samples lie in files, which the core can then read by itself."""

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stoker._base.errors import sample_error
from stoker._codecs import pillow
from stoker._codecs.wide import ValueRange
from stoker._sources.source import Record, with_own_transforms
from stoker._sources.torch_dataset import Dataset
from stoker._storage.local import LOCAL, read_file
from stoker._storage.storage import Blob

if TYPE_CHECKING:
    from stoker._base.fields import Fields

FilePath = str | bytes


@dataclass
class RecordBatch:
    """The records of one batch from a stored source. Any thread may read it.

    In this base class, each sample is a whole file.
    """

    paths: list[FilePath]  # For the core. One is empty if only `record` can get the sample.
    targets: list[Any]
    spans: NDArray[np.int64] | None = None  # For the core, if samples are parts of files.
    # For the core too: the image files that are in memory, by their place in the batch.
    encoded: dict[int, NDArray[np.uint8]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def has_all_targets(self) -> bool:
        """Whether `targets` has them. If not, they are inside the samples."""
        return True

    def name(self, index: int) -> str:
        return os.fsdecode(self.paths[index])

    def record(self, index: int) -> Record:
        return Record(read_file(self.paths[index]), self.targets[index], self.name(index))

    def image_file(self, index: int) -> FilePath | IO[bytes]:
        """Returns a path or a file for Pillow to open."""
        if self.spans is None:
            return self.paths[index]
        return io.BytesIO(bytes(self.record(index).image))

    def image_start(self, index: int, length: int) -> bytes:
        """Reads up to that much of an image file, or nothing if only `record` can get it."""
        if self.spans is not None or not self.paths[index]:
            return b""
        with Blob(LOCAL, os.fsdecode(self.paths[index])).open() as file:
            return file.read(length) or b""

    def image_parts(self) -> tuple[list[FilePath], NDArray[np.int64]] | None:
        """For targets inside the samples: the files, and where in each span the image lies.

        With these the core can read the samples, and leave the rest of each span to `target_in`.
        """
        return None

    def target_in(self, index: int, rest: bytes) -> Any:
        """Decodes a sample's target from the bytes of its span without those of its image."""
        raise NotImplementedError

    def settled(self) -> "RecordBatch":
        """Waits for whatever is on its way, so that the result can be pickled."""
        return self


class Stored(ABC):
    """A source whose samples lie in files, local or remote."""

    root: str
    is_remote = False
    fields: "Fields | None" = None  # The parts of its targets that move with the image.
    upright = False  # Whether the format says that EXIF orientation is to be applied.
    value_range: ValueRange | None = None  # Black and white, in images of over 8 bits.

    @property
    def has_local_image_files(self) -> bool:
        """Whether samples are local files of their own, which a cache has to check one by one."""
        return False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def record_batch(self, rows: Sequence[int], held: Sequence[bool] = ()) -> RecordBatch:
        """Returns the records of some rows, and starts to fetch those that no cache holds."""

    @abstractmethod
    def identity(self) -> tuple[str, str] | None:
        """Returns a name that no other data has in any process, and a version; or None."""

    @abstractmethod
    def listing(self, rows: Sequence[int]) -> tuple[list[bytes], list[Any]]:
        """Returns names that stay the same when the dataset is moved, and the known targets."""

    @abstractmethod
    def name(self, index: int) -> str: ...

    def record(self, index: int) -> Record:
        record = self.record_batch([range(len(self))[index]]).record(0)
        if not self.fields:
            return record
        from stoker._sources.field_files import loaded

        decoding = self.decode_options(pillow.DecodeOptions())
        return record._replace(target=loaded(record.target, decoding))

    def version(self) -> str:
        """Returns text that changes when a file that holds many of its samples does."""
        return ""

    def identity_of_images(self) -> tuple[str, str] | None:
        """Like `identity`, but it need not cover the targets, nor local files of their own."""
        return self.identity()

    def stated_sizes(self) -> NDArray[np.integer] | None:
        """Returns each image's height and width as metadata gives them, with 0 where it does not.

        They may be wrong. Returns None if there is no such metadata.
        """
        return None

    def decode_options(self, asked: pillow.DecodeOptions) -> pillow.DecodeOptions:
        """Returns a loader's options with those that belong to this dataset."""
        upright = asked.exif_orientation or self.upright
        return asked._replace(exif_orientation=upright, value_range=self.value_range)

    def remark(self) -> str:
        """Returns what `explain` says of the format."""
        return ""


class FileSource(Stored):
    """A source that has a local file for each sample."""

    @property
    def has_local_image_files(self) -> bool:
        return True

    @abstractmethod
    def locate(self, rows: Sequence[int]) -> tuple[list[FilePath], list[Any]]:
        """Returns the paths and the targets of some samples."""

    def record_batch(self, rows: Sequence[int], held: Sequence[bool] = ()) -> RecordBatch:
        return RecordBatch(*self.locate(rows))

    def identity(self) -> tuple[str, str]:
        """Each file has a version of its own."""
        ends = [self.name(0), self.name(-1)] if len(self) else []
        return repr((os.path.realpath(self.root), len(self), ends)), ""

    def listing(self, rows: Sequence[int]) -> tuple[list[bytes], list[Any]]:
        prefix, (paths, targets) = os.fsencode(os.path.join(self.root, "")), self.locate(rows)
        return [os.fsencode(path).removeprefix(prefix) for path in paths], targets

    def name(self, index: int) -> str:
        return self.record_batch([range(len(self))[index]]).name(0)


class SampleList(FileSource):
    """Reads the `samples` of someone's dataset, so it costs no memory and sees later edits."""

    def __init__(self, holder: Any, root: str | os.PathLike[str]) -> None:
        self._holder = holder
        self.root = os.fspath(root)

    def __len__(self) -> int:
        return len(self._holder.samples)

    def locate(self, rows: Sequence[int]) -> tuple[list[FilePath], list[Any]]:
        samples = [self._holder.samples[i] for i in rows]
        return [path for path, _ in samples], [target for _, target in samples]


class StoredDataset(Stored, Dataset[tuple[Image.Image, Any]]):
    """What `stoker.open` returns: also a torch Dataset of (PIL image, target)."""

    classes: list[str]

    def __getitem__(self, index: int) -> tuple[Image.Image, Any]:
        record_batch = self.record_batch([range(len(self))[index]])
        try:
            image, target, _ = record_batch.record(0)
            decoding = self.decode_options(pillow.DecodeOptions())
            picture = pillow.rgb_image(image, decoding)
            if self.fields:
                from stoker._sources.field_files import fitted

                turn = pillow.orientation(image, decoding) if decoding.exif_orientation else 1
                target = fitted(target, picture.size[::-1], turn, decoding)
        except Exception as error:
            raise sample_error(index, record_batch.name(0), error) from error
        return with_own_transforms(self, picture, target)

    def __repr__(self) -> str:
        counts = f"{len(self)} images, {len(self.classes)} classes"
        return f"{type(self).__name__}({self.root!r}, {counts})"
