"""Runs a function in a forked process, where it can be capped or killed."""

import multiprocessing
import resource
import signal
import sys

import psutil
import torch

_HUNG_SECONDS = 120


def started(function):
    def main():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        function()

    (process := multiprocessing.get_context("fork").Process(target=main)).start()
    return process


def ending(process):
    """Its exit code. A traceback is in the test's captured output."""
    process.join(_HUNG_SECONDS)
    code = "hung" if process.is_alive() else process.exitcode
    process.kill()
    return code


def run(function):
    assert ending(started(function)) == 0


def lower(limit, value):
    """Returns what it was."""
    before, hard = resource.getrlimit(limit)
    resource.setrlimit(limit, (value, hard))
    return before


def run_capped(function, megabytes, cpu_seconds=20):
    """The memory is on top of what the process has. Only Linux enforces it."""

    def capped():
        if sys.platform == "linux":
            lower(resource.RLIMIT_AS, psutil.Process().memory_info().vms + megabytes * 10**6)
        lower(resource.RLIMIT_CPU, cpu_seconds)
        function()

    run(capped)


def kill_while_writing(function, at_byte):
    """The system ends it, as kill -9 would, in the middle of a file."""

    def doomed():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        lower(resource.RLIMIT_FSIZE, at_byte)
        function()

    assert ending(started(doomed)) == -signal.SIGXFSZ
