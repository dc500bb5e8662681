"""Pairs each image with the one file that annotates it, by name."""

import posixpath
import re
import unicodedata
from collections.abc import Callable
from functools import cached_property

from stoker._base.errors import ChoiceNeeded, NoImagesError, printable
from stoker._sources.annotated.folders import Annotations
from stoker._sources.annotated.samples import Images, stem_of
from stoker._sources.folders import layout
from stoker._sources.folders.file_tree import FileTree

_MASK_WORDS = "masks?|m|l|labels?|gt|seg|segmentation|anno|annotation|target|clean|sharp|hr"
_IMAGE_WORDS = "images?|img|im|sat|rgb|input|noisy|blur|lr|leftImg8bit"
_without_mask_word = re.compile(
    rf"^(?:masks?|labels?|gt|seg|target)[-_. ]|[-_. ](?:{_MASK_WORDS})(?:[-_ ]?\d+)?$", re.I
).sub
_without_image_word = re.compile(
    rf"^(?:images?|img|input)[-_. ]|[-_. ](?:{_IMAGE_WORDS})$", re.I
).sub


class Pairing:
    """Finds the annotations of images.

    Args:
        suffix: What an annotation's name has after its image's, with or without its extension. By
            default it has nothing, or for a mask or a second image a usual word such as `_mask`.
        is_optional: An image may have no file, and then gets an empty path.
    """

    def __init__(
        self,
        tree: FileTree,
        kind: Annotations,
        suffix: str | None = None,
        is_optional: bool = False,
    ) -> None:
        self._tree, self._kind, self._suffix, self._is_optional = tree, kind, suffix, is_optional
        self._folders: dict[tuple[str, bool], _Candidates] = {}

    def pairs(self, images: list[Images]) -> tuple[list[str], list[str]]:
        """Returns the paths of the images, and of their annotations.

        Raises if an image has none or several, or if two images would share one.
        """
        paths, others = list[str](), list[str]()
        for each in images:
            candidates = self._candidates(each)
            names = each.names
            if candidates.are_among_images:
                names = [name for name in names if not candidates.keys_of(name)]
            prefix, theirs = (posixpath.join(f, "") for f in (each.folder, each.annotations))
            paths += [prefix + name for name in names]
            matched = self._matched(each, names, candidates)
            others += [name and theirs + name for name in matched]
            if candidates.are_among_images and self._suffix is None:
                self._check_none_is_left(each, {*names, *matched})
        if not paths:
            raise NoImagesError(
                f"{printable(self._tree.place(images[0].folder))}: all its images are named like "
                f"{self._kind.noun}s; pass suffix= the end of the names of those that are"
            )
        self._check_none_is_shared(paths, others)
        return paths, others

    def _candidates(self, images: Images) -> "_Candidates":
        tree, folder, ending = self._tree, images.annotations, self._kind.ending
        key = folder, folder == images.folder and not ending
        if key not in self._folders:
            names: list[str] = []
            if tree.has_folder(folder):
                names = tree.files_in(folder, ending) if ending else tree.images_in(folder)
            self._folders[key] = _Candidates(names, "" if ending else self._suffix, key[1])
        return self._folders[key]

    def _matched(self, images: Images, names: list[str], candidates: "_Candidates") -> list[str]:
        if candidates.are_named_as(names):
            return candidates.names
        matched = []
        for name in names:
            found = candidates.of(name)
            if len(found) > 1:
                raise self._several(images, name, found)
            if not found and not self._is_optional:
                raise self._missing(images, name, candidates)
            matched.append(found[0] if found else "")
        return matched

    def _check_none_is_left(self, images: Images, paired: set[str]) -> None:
        """A file among the images that is only named like a mask may be an image without one."""
        for name in images.names:
            if name not in paired:
                raise ChoiceNeeded(
                    f"{printable(self._tree.place(posixpath.join(images.folder, name)))} is named "
                    f"like a {self._kind.noun}, but is that of no image; pass suffix= the end of "
                    f"the {self._kind.noun}s' names"
                )

    def _check_none_is_shared(self, paths: list[str], others: list[str]) -> None:
        if len(set(others)) == len(others):
            return
        owners: dict[str, str] = {}
        for path, other in zip(paths, others, strict=True):
            if other and (first := owners.setdefault(other, path)) != path:
                differ = stem_of(first) == stem_of(path)
                raise ChoiceNeeded(
                    f"{printable(self._tree.place(other))} could be the {self._kind.noun} of "
                    f"{printable(first)} or of {printable(path)}; "
                    + ("pass extensions= that of the images" if differ else "rename one of them")
                )

    def _several(self, images: Images, name: str, found: list[str]) -> ChoiceNeeded:
        stem = _without_image_word("", stem_of(name), 1)
        example = found[0].partition(stem_of(name) if stem_of(name) in found[0] else stem)[2]
        remedy = f"pass suffix= the end of the right one's name, such as {example!r}"
        return ChoiceNeeded(
            f"{printable(self._tree.place(posixpath.join(images.folder, name)))} could have "
            f"{printable(found[0])} or {printable(found[1])} as its {self._kind.noun}; "
            + ("delete one" if self._kind.ending else remedy)
        )

    def _missing(self, images: Images, name: str, candidates: "_Candidates") -> NoImagesError:
        stem = stem_of(name)
        image = self._tree.place(posixpath.join(images.folder, name))
        expected = self._tree.place(posixpath.join(images.annotations, candidates.expected(name)))
        expected += "" if candidates.names else self._kind.ending or ".png"
        longer = (other for other in candidates.names if other.startswith(stem) and other != name)
        suffixes = (other.removeprefix(stem) for other in longer)
        suffix = next((each for each in suffixes if each[0] in "-_. "), None)
        if suffix and not self._kind.ending:
            remedy = f"if it is {printable(stem + suffix)}, pass suffix={stem_of(suffix)!r}"
        elif self._kind.ending:
            remedy = "keep_unlabelled=True takes it for an image without objects"
        else:
            remedy = "labels='none' opens the images alone"
        return NoImagesError(
            f"{printable(image)} has no {self._kind.noun}: there is no {printable(expected)}; "
            f"{remedy}"
        )


class _Candidates:
    """The files of one folder, by the names of the images that they may belong to."""

    def __init__(self, names: list[str], suffix: str | None, are_among_images: bool) -> None:
        self.names = names
        self.are_among_images = are_among_images
        self._suffix = suffix
        self._has_extension = layout.is_image(suffix or "")

    def are_named_as(self, images: list[str]) -> bool:
        """Whether each image has the one file in its own place in the list, as is usual."""
        if len(images) != len(self.names) or self._suffix or self.are_among_images:
            return False
        stems = list(map(stem_of, images))
        return stems == list(map(stem_of, self.names)) and len(set(stems)) == len(stems)

    def of(self, image: str) -> list[str]:
        """Names that differ only in case or in Unicode form count if none is equal."""
        keys = {image, stem := stem_of(image), _without_image_word("", stem, 1)}
        if self._suffix == "":
            keys = {image, stem}
        found = {name for key in keys for name in self._by_key.get(key, ())}
        return sorted(found or {n for key in keys for n in self._by_folded.get(_folded(key), ())})

    def keys_of(self, name: str) -> list[str]:
        """Returns the names, without extensions, of the images that a file may belong to."""
        stem = stem_of(name)
        if self._suffix is not None:
            whole = name if self._has_extension else stem
            return [whole.removesuffix(self._suffix)] if whole.endswith(self._suffix) else []
        keys = {stem, _without_mask_word("", stem, 1)}
        return list(keys - {stem} if self.are_among_images else keys)

    def expected(self, image: str) -> str:
        """Returns the name that an image's file would have, going by that of another file."""
        stem = _without_image_word("", stem_of(image), 1) if self._suffix else stem_of(image)
        like = next((name for name in self.names if self.keys_of(name)), None)
        if like is None:
            extension = "" if self._has_extension or not self.names else ".png"
            return stem + (self._suffix or "_mask" * self.are_among_images) + extension
        key = min(self.keys_of(like), key=len)
        start, _, end = like.partition(key) if key else ("", "", like)
        return start + (_without_image_word("", stem, 1) if start else stem) + end

    @cached_property
    def _by_key(self) -> dict[str, list[str]]:
        return self._index(str)

    @cached_property
    def _by_folded(self) -> dict[str, list[str]]:
        return self._index(_folded)

    def _index(self, spelling: Callable[[str], str]) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for name in self.names:
            for key in self.keys_of(name):
                index.setdefault(spelling(key), []).append(name)
        return index


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
