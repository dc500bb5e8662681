import functools
import gc
import http.server
import os
import tempfile
import threading
from pathlib import Path

import pytest
import servers
import support
import torch

from stoker import _core

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # It would ask PyPI for a newer release on import.


def pytest_collection_finish():
    """Spares each later garbage collection a walk over all that torch and the frameworks define."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Every test starts with no index, and none touches the user's."""
    # Not mktemp, which lists the folders of all earlier tests to number the next.
    folder = Path(tempfile.mkdtemp(prefix="cache", dir=tmp_path_factory.getbasetemp()))
    monkeypatch.setenv("STOKER_CACHE_DIR", str(folder))
    for name in ("STOKER_SIMD", "STOKER_INDEX_BUDGET", "STOKER_COPY_BUDGET", "LOCAL_WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")  # Only loopback is ever asked.
    return folder


_FASTEST, *_OTHERS = _core.instruction_sets()


@pytest.fixture(params=[_FASTEST, *(pytest.param(s, marks=pytest.mark.slow) for s in _OTHERS)])
def simd(request, monkeypatch):
    monkeypatch.setenv("STOKER_SIMD", request.param)
    return request.param


@pytest.fixture(scope="session")
def shared_data():
    if not support.SHARED_DATA.is_dir():
        support.skip_or_fail_in_ci("the real image files in ../shared/data are not here")
    return support.SHARED_DATA


@pytest.fixture(scope="session")
def real_photos(shared_data):
    """A tenth of the ImageNet files."""
    files = sorted(shared_data.glob("imagenet/*/*"))[::10]
    return support.Records(file.read_bytes() for file in files)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """23 JPEGs of different sizes in three classes. Tests must not change them."""
    return support.write_photos(tmp_path_factory.mktemp("photos"), 23)


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """A folder, and the ports of an S3 and a web server that serve it."""
    if not servers.has_rclone():
        support.skip_or_fail_in_ci("rclone 1.65 or newer, which is the S3 server, is not installed")
    root, fresh = tmp_path_factory.mktemp("served"), "--dir-cache-time=0"
    with servers.rclone("s3", root, fresh) as s3, servers.rclone("http", root, fresh) as http:
        yield root, s3, http


@pytest.fixture
def site(tmp_path):
    """A folder, its address, and the paths that have been asked for."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

        def log_message(self, *_):
            pass

    (folder := tmp_path / "site").mkdir()
    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}/", asked
        server.shutdown()
