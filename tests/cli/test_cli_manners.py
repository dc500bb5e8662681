"""How every command starts and ends: imports, mistakes, signals, pipes, and users' names."""

import ast
import json
import os
import pickle
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import writers as w
from support import make_jpeg, skip_or_fail_in_ci
from typer.testing import CliRunner

import stoker
from stoker._cli import app, survey

COMMANDS = ("info", "check", "index", "cache", "cache clear", "pack", "preview", "bench")


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.slow
def test_help_and_cache_need_no_torch():
    code = f"""if True:
        import contextlib, sys
        from stoker._cli import app
        helps = [command + " --help" for command in {COMMANDS}]
        for line in ["--help", "--version", "cache", *helps]:
            with contextlib.suppress(SystemExit):
                app(line.split())
        sys.exit(" ".join(sorted({{"torch", "numpy", "PIL"}} & set(sys.modules))) or 0)
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("Usage:") == len(COMMANDS) + 1


def test_the_version_is_that_of_the_package():
    result = run("--version")
    assert (result.exit_code, result.stdout) == (0, f"stoker {metadata.version('stoker')}\n")


def test_the_help_names_every_recipe():
    for command in ("bench", "preview"):
        assert all(name in run(command, "--help").stdout for name in stoker.recipes.NAMES)


def test_the_lazy_names_are_those_that_a_type_checker_sees():
    tree = ast.parse(Path(stoker.__file__).read_text())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    seen = {}
    exec(compile(ast.Module(imports, []), "", "exec"), {}, seen)
    assert seen == {name: getattr(stoker, name) for name in stoker.__all__}
    assert [name for name in dir(stoker) if name in seen] == sorted(stoker.__all__)
    assert pickle.loads(pickle.dumps(stoker.Loader)) is stoker.Loader
    with pytest.raises(AttributeError, match="no attribute 'Laoder'"):
        _ = stoker.Laoder


@pytest.mark.slow
def test_any_module_can_be_the_first_to_be_imported():
    """Plays the imports through as Python does. Doing them would take a minute."""
    root = Path(stoker.__file__).parent
    files = {
        ".".join(f.relative_to(root.parent).with_suffix("").parts): f for f in root.rglob("*.py")
    }
    bodies = {n.removesuffix(".__init__"): ast.parse(f.read_text()).body for n, f in files.items()}

    def load(module, finished):
        if module in finished or module not in bodies:
            return
        load(module.rpartition(".")[0], finished)
        if module in finished:
            return
        finished[module] = False
        for node in bodies[module]:
            for name in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                origin = getattr(node, "module", name.name)
                load(origin, finished)
                if f"{origin}.{name.name}" in bodies:
                    load(f"{origin}.{name.name}", finished)
                elif origin == "stoker" and name.name in stoker._HOMES:
                    load(origin := f"stoker.{stoker._HOMES[name.name]}", finished)
                    assert finished[origin], f"{module} needs {origin}, which is importing it"
                else:
                    assert finished.get(origin, True), (
                        f"{module} needs {origin}, which is importing it"
                    )
        finished[module] = True

    for module in bodies:
        load(module, {})


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("info missing", "nothing at that path"),
        ("check missing/*.tar", "nothing at that path"),
        ("index photos --format jpeg", "no format 'jpeg'"),
        ("info photos --split train", "no split 'train'"),
        ("info photos -o colour=red", "no option 'colour'"),
        ("info photos -o classes=5", "classes"),
        ("info photos photos", "expected a folder"),
        ("info nosuch://bucket/x", "nosuch"),
        ("info cut.zip", "cut.zip"),
        ("pack photos cut.zip", "exists"),
        ("pack photos cut.zip/x", "cut.zip"),
        ("preview photos --out x.txt", "no kind of picture"),
        ("preview photos --out missing/x.png --images 1", "No such file or directory"),
        ("preview photos --out x.png --recipe best", "no recipe 'best'"),
        ("preview dummy-3072 --out x.png", "no images"),
        ("bench dummy-3072", "no images"),
        ("bench --recipe best", "no recipe 'best'"),
    ],
)
def test_a_mistake_is_one_line(line, words, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").symlink_to(photos)
    (tmp_path / "cut.zip").write_bytes(b"PK\3\4" + bytes(40))
    result = run(*line.split(), "--json")
    assert result.exit_code == 1
    assert re.fullmatch(f"error: .*{words}.*\n", result.stderr)
    assert words in json.loads(result.stdout)["error"]


@pytest.mark.parametrize(
    ("typed", "format", "ending"),
    [
        ("birds/trian", None, "did you mean {}/birds/train?"),
        ("Birds/train ", "folder", "did you mean {}/birds/train?"),
        ("bird/val", None, "did you mean {}/birds/val.zip?"),
        ("brids/*.zip", None, "did you mean {}/birds/*.zip?"),
        ("birds/{val,val2}.zip", None, "expected files"),
        ("link/train", None, "{}/link is a broken link to unmounted"),
        ("birds/elephants", "lmdb", "expected data in the format 'lmdb'"),
        ("birds/val.zip/a", "mnist", "download=True fetches it"),
    ],
)
def test_a_mistyped_path_says_first_that_nothing_is_there(typed, format, ending, tmp_path):
    w.write_files(tmp_path, {"birds/train/0.jpg": b"", "birds/val.zip": b""})
    (tmp_path / "link").symlink_to("unmounted")
    with pytest.raises(FileNotFoundError) as caught:
        stoker.open(tmp_path / typed, format)
    message = str(caught.value)
    assert message.split(": ")[1].startswith("found nothing at that path; ")
    assert message.endswith(ending.format(tmp_path))
    options = ["--format", format] if format else []
    assert run("info", tmp_path / typed, *options).stderr.startswith(f"error: {message}")


@pytest.mark.parametrize(
    "arguments",
    [
        ["info"],
        ["info", ""],
        ["info", "x", "-o", "numbered"],
        ["info", "x", "-o", "a=1", "-o", "a.b=2"],
        ["check", "x", "--workers", "0"],
        ["check", "--\x1b[2J"],
        ["cache", "clear", "\x1b[2J"],
        ["pack", "x"],
    ],
)
def test_a_wrong_command_line_exits_with_2(arguments):
    result = run(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "\x1b[2J" not in result.stderr


def test_names_stay_text(tmp_path):
    name = "[bold]:smile:\x1b[2J\n\udcff"
    files = {f"{split}/{name}{split}/{name}.jpg": make_jpeg(16, 16) for split in ("train", "val")}
    files |= {f"{split}/shared/0.jpg": make_jpeg(16, 16) for split in ("train", "val")}
    root = w.write_files(tmp_path / name, files | {f"val/{name}val/bad{name}.jpg": b""})
    out = tmp_path / f"{name}.png"
    for arguments in (["info"], ["check"], ["index"], ["preview", "--out", out]):
        result = run(*arguments, root)
        assert re.search(r"\[bold\]:smile:\\x1b\[2J\\n\\(xff|udcff)", result.output)
        assert "\x1b" not in result.output
    (found,) = json.loads(run("check", root, "--json").stdout)["unreadable"]
    assert os.path.exists(found["name"])


def test_ctrl_c_ends_quietly(photos, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(survey, "_loader", interrupted)
    result = run("check", photos)
    assert (result.exit_code, result.output) == (130, "stoker: interrupted\n")


def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "stoker", "cache"]
    with os.fdopen(writer, "w") as pipe:
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (141, b"")


def test_a_full_disk_is_an_error():
    if not os.path.exists("/dev/full"):
        skip_or_fail_in_ci("there is no /dev/full")
    command = [sys.executable, "-um", "stoker", "cache"]
    with open("/dev/full", "w") as full:
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1
    assert result.stderr == "error: cannot write the output: No space left on device\n"
