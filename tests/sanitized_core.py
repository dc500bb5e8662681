"""A pytest plugin that swaps in the core which scripts/test-sanitized or test-threads has built."""

import importlib.util
import os
import sys
from pathlib import Path

build = os.environ.get("SANITIZED_BUILD", "build/sanitized")
(library,) = (Path(__file__).parent.parent / build).glob("_core*.so")
spec = importlib.util.spec_from_file_location("stoker._core", library)
sys.modules[spec.name] = core = importlib.util.module_from_spec(spec)
spec.loader.exec_module(core)


def pytest_sessionstart():
    from stoker._engine.native import threads

    assert threads._core is core
