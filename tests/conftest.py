import pytest
import support

from stoker import _core


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Every test starts with no index, and none touches the user's."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("STOKER_CACHE_DIR", str(folder))
    for name in ("STOKER_SIMD", "STOKER_INDEX_BUDGET", "LOCAL_WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
    return folder


@pytest.fixture(params=_core.instruction_sets())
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
