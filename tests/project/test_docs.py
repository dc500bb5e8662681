"""Runs the code blocks of the manual, those of a page in order, and follows its links."""

import argparse
import json
import os
import re
import runpy
import shlex
import shutil
import socket
import string
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import servers
import torch.distributed as dist
import writers as w
from annotated_data import write_masks, write_voc
from coco_data import write_coco
from support import ROOT, make_jpeg, noise, write_photos
from torch.distributed import run as torchrun
from typer.testing import CliRunner

from stoker._cli import app, timing
from stoker._sources import opening

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
# It needs a cluster, so the tests of Ray run its blocks.
ON_A_CLUSTER = "ray.md"


def blocks_of(page):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    assert {kind for kind, _ in found} <= {"python", "sh", "text", "cpp"}
    return [(kind, code) for kind, code in found if kind in ("python", "sh")]


def write_tokenizer(folder):
    """Writes the files of a CLIP tokenizer that knows only letters."""
    letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    tokens = ["<|startoftext|>", "<|endoftext|>", *letters]
    files = {
        "vocab.json": json.dumps({token: number for number, token in enumerate(tokens)}),
        "merges.txt": "#version: 0.2\n",
        "tokenizer_config.json": json.dumps({"model_max_length": 77}),
    }
    w.write_files(folder, {name: text.encode() for name, text in files.items()})


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("manual")
    write_photos(root / "imagenet/train", 12)
    write_photos(root / "imagenet/val", 6, seed=1)
    w.write_cifar10(root / "data", np.stack([noise(32, 32, i) for i in range(15)]), [0, 1, 2] * 5)
    for i in range(3):
        sample = {"__key__": str(i), "jpg": make_jpeg(32, 32), "txt": "a caption", "cls": i}
        w.write_shard(root / f"shards/train-{i:04}.tar", [sample])
    write_tokenizer(root / "openai/clip-vit-base-patch32")
    w.write_files(root / "art", {"1.jpg": make_jpeg(32, 32), "1.txt": b"a caption\n"})
    write_masks(root / "roads")
    write_voc(root / "voc")
    (root / "coco/annotations").mkdir(parents=True)
    write_coco(root / "coco").rename(root / "coco/annotations/instances_val2017.json")
    (root / "coco/images").rename(root / "coco/val2017")
    return root


@pytest.fixture
def workplace(data, tmp_path, monkeypatch):
    """Works in a folder that has the data which the pages mention, and reaches no other host."""
    monkeypatch.chdir(shutil.copytree(data, tmp_path / "data"))
    monkeypatch.setattr(opening, "_registered", {})
    monkeypatch.setattr(timing, "_MIN_SECONDS", 0.01)
    monkeypatch.setattr(timing, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("LOCAL_RANK", "0")
    look_up = socket.getaddrinfo
    monkeypatch.setattr(
        socket,
        "getaddrinfo",
        lambda host, *a, **k: look_up(host, *a, **k) if host == "127.0.0.1" else pytest.fail(host),
    )


def with_local_servers(code, request):
    root, s3, http = request.getfixturevalue("served")
    shutil.copytree("imagenet", root / "manual/imagenet", dirs_exist_ok=True)
    shutil.copytree("shards", root / "manual/shards", dirs_exist_ok=True)
    code = code.replace("https://example.org", f"http://127.0.0.1:{http}/manual")
    code = code.replace('{"anon": True}', repr(servers.s3_options(s3)))
    return code.replace("s3://bucket", "s3://manual")


class Parsed(BaseException):
    """Stops a script once it has accepted its arguments."""


def parse_only(script, *arguments):
    """Runs a script up to its argument parser. Training takes minutes, and has tests of its own."""
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser):
        raise Parsed(parse(parser))

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop),
        mock.patch.object(sys, "argv", [script, *arguments]),
        pytest.raises(Parsed),
    ):
        runpy.run_path(str(ROOT / script), run_name="__main__")


def check_torchrun(*arguments):
    parsed = torchrun.get_args_parser().parse_args(arguments)
    parse_only(parsed.training_script, *parsed.training_script_args)


def check_pip(verb, *requirements):
    """scripts/test-install does the real installation."""
    assert verb == "install"
    project = (ROOT / "pyproject.toml").read_text()
    for requirement in requirements:
        match = re.fullmatch(r"-e|\.(?:\[(.*)\])?", requirement)
        assert match, requirement
        for extra in match[1].split(",") if match[1] else ():
            assert re.search(rf"^{extra} = \[", project, re.MULTILINE), extra


def check_script(name, *arguments):
    """The scripts run these very tests, so they are only checked for their syntax and options."""
    assert os.access(ROOT / name, os.X_OK)
    subprocess.run(["bash", "-n", ROOT / name], check=True)
    for argument in arguments:
        assert argument in (ROOT / name).read_text() or (ROOT / argument).exists()


def run_command(command):
    program, *arguments = shlex.split(command, comments=True)
    if program.startswith("scripts/"):
        check_script(program, *arguments)
    else:
        runners = {"python": parse_only, "torchrun": check_torchrun, "pip": check_pip}
        (runners | {"stoker": run_stoker})[program](*arguments)


@pytest.mark.parametrize(
    "command",
    [
        "python examples/train_cifar.py data --no-such-option",
        "torchrun --nproc-per-node 8 examples/no_such_script.py",
        "pip install .[no-such-extra]",
        "scripts/no-such-script",
    ],
)
def test_a_wrong_command_is_noticed(command):
    with pytest.raises((AssertionError, FileNotFoundError, SystemExit)):
        run_command(command)


def run_stoker(*given):
    arguments = list(given)
    if arguments[0] == "bench":
        arguments += ["--images=4", "--batch-size=2", "--rounds=1"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks_of(p) and p.name != ON_A_CLUSTER], ids=lambda p: p.name
)
@pytest.mark.usefixtures("workplace")
def test_the_code_runs(page, request):
    names = {"__name__": "manual"}  # A page has to import all that it uses.
    for kind, code in blocks_of(page):
        if kind == "sh":
            for command in re.split(r"\n| && ", code.strip()):
                run_command(command)
            continue
        if module := re.match(r"# (\w+\.py)\n", code):  # The page's commands import it.
            Path(module[1]).write_text(code)
        if "init_process_group" in code:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            request.addfinalizer(dist.destroy_process_group)
        code = with_local_servers(code, request) if "://" in code else code
        exec(compile(code, page.name, "exec"), names)


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), (path, anchor)


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    pages = (name for name in os.listdir(ROOT / "docs") if name.endswith(".md"))
    assert [name for name in pages if f"(docs/{name})" not in readme] == []
