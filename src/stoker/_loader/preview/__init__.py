"""`Loader.preview`: a batch as a labelled contact sheet."""

from stoker._loader.preview.batch import preview_batch

__all__ = ["preview_batch"]
