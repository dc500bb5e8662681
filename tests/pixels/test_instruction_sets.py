"""Kernels that this CPU cannot run give the same bytes as those that it can.

The other tests hold this CPU's kernels to Pillow. Here a small C++ program is built for each
architecture: one is run under qemu, and the AVX-512 kernels go through SIMDe's portable intrinsics.
"""

import platform
import random
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest
from support import ROOT, SHARED_DATA, SUBSAMPLINGS, make_jpeg, skip_or_fail_in_ci

HOST = platform.machine().replace("arm64", "aarch64")


def build(name, *options):
    folder = ROOT / "build" / name
    source = ROOT / "tests" / "native"
    configure = ["cmake", "-GNinja", "-S", source, "-B", folder, "-DSTOKER_WERROR=ON", *options]
    for command in (configure, ["cmake", "--build", folder]):
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
    return folder / "check"


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            skip_or_fail_in_ci(f"{program} is not installed")


@cache
def command_for(architecture):
    """Builds the program, and returns how to run it."""
    need("cmake", "ninja")
    options = ["-DCMAKE_BUILD_TYPE=Release"]
    if architecture == "x86_64":
        if not Path("/usr/include/simde").is_dir():
            skip_or_fail_in_ci("SIMDe's headers (libsimde-dev) are not installed")
        options.append("-DSTOKER_EMULATE_AVX512=ON")
    if architecture == HOST:
        return [build(architecture, *options)]
    compiler, emulator = f"{architecture}-linux-gnu-g++", f"qemu-{architecture}"
    need(compiler, emulator)
    cross = [f"-DCMAKE_CXX_COMPILER={compiler}", "-DCMAKE_EXE_LINKER_FLAGS=-static"]
    return [emulator, "-cpu", "max", build(architecture, *options, *cross)]


def digests(command, simd, files):
    result = subprocess.run([*command, simd, *files], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return dict(zip(files, result.stdout.splitlines(), strict=True))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("files"), random.Random(0)
    for i in range(100):
        options = {
            "quality": rng.choice([5, 75, 100]),
            "restart_marker_blocks": rng.choice([0, 0, 3]),
        }
        options["progressive"] = i % 4 == 1 and i % 3 != 0 and SUBSAMPLINGS[i % 5] != "4:4:0"
        size = rng.randint(5, 300), rng.randint(1, 150)
        data = bytearray(make_jpeg(*size, SUBSAMPLINGS[i % 5], i, noisy=i % 3 == 0, **options))
        if i >= 50:
            data[rng.randrange(len(data) if i % 2 else 90)] ^= 0x40
        (folder / f"{i}.jpg").write_bytes(data)
    real = sorted(SHARED_DATA.glob("imagenet/*/*"))[::10] + sorted(SHARED_DATA.glob("odd/*.jpg"))
    return sorted(folder.iterdir()) + [file for file in real if file.stat().st_size < 500_000]


@pytest.mark.slow
def test_all_instruction_sets_agree(files):
    expected = digests(command_for(HOST), "plain", files)
    assert 60 < sum("declined" not in line for line in expected.values()) < len(files)
    for architecture, simd in [("x86_64", "avx2"), ("x86_64", "avx512"), ("aarch64", "neon")]:
        assert digests(command_for(architecture), simd, files) == expected, simd
