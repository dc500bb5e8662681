"""The time and the peak memory, beyond the imports, that opening a long file list takes.

Usage: python benchmarks/file_lists.py [--rows N] [FORM ...]
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Each has a header, a row, and the options that it needs. The paths are as long as ImageNet's.
FORMS = {
    "labels.csv": ("path,label\n", "{path}.JPEG,{label}\n", {}),
    "names.csv": ("id,path,species\n", "{row},{path}.JPEG,n{label:08}\n", {}),
    "ids.csv": ("ImageId,Class\n", "{path},n{label:08}\n", {"suffix": ".JPEG"}),
    "quoted.csv": ('"path","label"\n', '"{path}.JPEG","n{label:08}"\n', {}),
    "spaces.txt": ("", "{path}.JPEG {label}\n", {}),
    "lines.jsonl": ("", '{{"file_name": "{path}.JPEG", "label": {label}}}\n', {}),
}
FILES = 1000  # The rows name these over again. Opening looks for only a few of them.


def write(folder: Path, form: str, rows: int) -> None:
    header, line, _ = FORMS[form]
    paths = [f"train/n{label:08}/n{label:08}_10026" for label in range(FILES)]
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{path}.JPEG").touch()
    with open(folder / form, "w") as file:
        file.write(header)
        for row in range(rows):
            file.write(line.format(row=row, path=paths[row % FILES], label=row % FILES))


def measure(path: Path) -> None:
    import psutil

    import stoker

    open_list, before = stoker.open, psutil.Process().memory_info().rss
    started, cpu = time.perf_counter(), time.process_time()
    rows = len(open_list(path, **FORMS[path.name][2]))
    seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    print(f"{path.name:12} {rows:,} rows  {seconds:.2f} s ({cpu:.2f} of CPU)  {peak / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("forms", nargs="*", default=list(FORMS))
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure(arguments.measure)
    with tempfile.TemporaryDirectory() as folder:
        for form in arguments.forms:
            write(Path(folder), form, arguments.rows)
            # A new process, so that one form's peak does not hide another's.
            subprocess.run([sys.executable, __file__, "--measure", f"{folder}/{form}"], check=True)


if __name__ == "__main__":
    main()
