"""Runs one target under atheris. scripts/fuzz builds the core and loads the sanitizers for it."""

import argparse
import collections
import hashlib
import importlib
import importlib.util
import json
import os
import random
import sys
import time
import traceback
import warnings
from pathlib import Path

import atheris

from fuzz import TARGETS

BUILD = Path(__file__).parent.parent / "build" / "fuzz"


class Campaign:
    """Keeps one input for each place where a check fails, and goes on."""

    def __init__(self, target, folder, seconds):
        self._target, self._folder, self._seconds = target, folder, seconds
        self._outcomes = collections.Counter()
        self._started, self._cpu_started = time.monotonic(), time.process_time()

    def check(self, data):
        try:
            self._outcomes[self._target.check(data)] += 1
        except Exception as error:
            self._outcomes["failed"] += 1
            self._keep(data, error)
        if time.monotonic() - self._started > self._seconds:
            self._finish()

    def mutate(self, data, max_size, seed):
        rng = random.Random(seed)
        if hasattr(self._target, "mutate") and rng.random() < self._target.OWN_MUTATIONS:
            return self._target.mutate(data, rng)[:max_size]
        return atheris.Mutate(data, max_size)

    def _keep(self, data, error):
        last = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}"
        if not (path := self._folder / f"finding-{place}").exists():
            path.write_bytes(data)
            print(f"{path}:", *traceback.format_exception(error), sep="\n", flush=True)

    def _finish(self):
        run = {"cpu_seconds": round(time.process_time() - self._cpu_started), **self._outcomes}
        with open(self._folder / "runs.jsonl", "a") as log:
            print(json.dumps(run), file=log)
        print(run, flush=True)
        os._exit(int("failed" in run))  # libFuzzer's loop has no way out.


def use_instrumented_core():
    (library,) = BUILD.glob("_core*.so")
    spec = importlib.util.spec_from_file_location("stoker._core", library)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def instrument(prefixes):
    """Of modules that are loaded already, which spares torch the import hook."""
    for name, module in list(sys.modules.items()):
        if name.startswith(prefixes):
            for function in functions_in(module, name):
                atheris.instrument_func(function)


def functions_in(holder, module):
    for value in vars(holder).values():
        value = getattr(value, "__func__", value)
        if getattr(value, "__module__", None) != module:
            continue
        if hasattr(value, "__code__"):
            yield value
        elif isinstance(value, type):
            yield from functions_in(value, module)


def main():
    # The symbolizer cannot start with it, and gets the environment from before any addition.
    os.environ.pop("LD_PRELOAD", None)
    parser = argparse.ArgumentParser(prog="scripts/fuzz", epilog="Other flags go to libFuzzer.")
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("seconds", type=float)
    options, flags = parser.parse_known_args()

    folder = BUILD / options.target
    (corpus := folder / "corpus").mkdir(parents=True, exist_ok=True)
    os.environ["STOKER_CACHE_DIR"] = str(folder / "cache")
    use_instrumented_core()
    target = importlib.import_module(f"fuzz.{options.target}")
    warnings.simplefilter("ignore")
    for seed in target.seeds():
        (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
    instrument(target.INSTRUMENTED)

    campaign = Campaign(target, folder, options.seconds)
    limits = [f"-max_len={target.MAX_BYTES}", "-timeout=60", "-malloc_limit_mb=1024"]
    arguments = [sys.argv[0], str(corpus), f"-artifact_prefix={folder}/", "-rss_limit_mb=4096"]
    atheris.Setup([*arguments, *limits, *flags], campaign.check, custom_mutator=campaign.mutate)
    atheris.Fuzz()


main()
