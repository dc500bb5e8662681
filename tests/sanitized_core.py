"""A pytest plugin that swaps in the core which scripts/test-sanitized has built."""

import importlib.util
import sys
from pathlib import Path

(library,) = (Path(__file__).parent.parent / "build/sanitized").glob("_core*.so")
spec = importlib.util.spec_from_file_location("stoker._core", library)
sys.modules[spec.name] = core = importlib.util.module_from_spec(spec)
spec.loader.exec_module(core)


def pytest_sessionstart():
    from stoker.engine import threads

    assert threads._core is core
