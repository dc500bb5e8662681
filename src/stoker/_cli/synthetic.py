"""The former home of `photo_like`, which tests and benchmarks import."""

from stoker._cli.workloads import photo_like

__all__ = ["photo_like"]
