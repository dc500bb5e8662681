"""AddressSanitizer sees an overrun that stays inside a scratch buffer's own allocation."""

import shutil
import subprocess

import pytest
from support import ROOT, skip_or_fail_in_ci


@pytest.mark.slow
def test_the_spare_capacity_of_a_buffer_is_poisoned(tmp_path):
    if not shutil.which("g++"):
        skip_or_fail_in_ci("g++ is not installed")
    program, source = tmp_path / "overrun", ROOT / "tests/native/overrun.cpp"
    flags = ["-std=c++20", "-fsanitize=address", f"-I{ROOT / 'csrc'}"]
    subprocess.run(["g++", *flags, source, "-o", program], check=True)

    def write_at(offset):
        options = {"ASAN_OPTIONS": "detect_leaks=0:symbolize=0"}
        return subprocess.run([program, str(offset)], capture_output=True, text=True, env=options)

    assert write_at(-1).returncode == 0
    for offset in (0, 50_000):
        assert "use-after-poison" in write_at(offset).stderr
