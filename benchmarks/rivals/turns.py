"""Runs a generator in a process of its own, which is frozen except while it is asked for a value.

So a loader that crashes or hangs harms no other, takes no CPU in another's turn, and makes no
batches ahead off the clock.
"""

import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any


class Failed(Exception):
    pass


class Turns:
    def __init__(self, values: Iterator[Any], timeout: float) -> None:
        self._timeout = timeout
        self._pipe, far_end = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=_serve, args=(values, far_end, self._pipe))
        self._process.start()
        far_end.close()
        os.setpgid(self._process.pid, self._process.pid)  # Signals then reach its workers too.

    def take(self) -> Any:
        self._signal(signal.SIGCONT)
        try:
            self._pipe.send(None)
            if not self._pipe.poll(self._timeout):
                raise Failed("hung")
            return self._pipe.recv()
        except (EOFError, OSError) as error:
            raise Failed("crashed") from error
        finally:
            self._signal(signal.SIGSTOP)

    def close(self) -> None:
        if not self._pipe.closed:
            self._signal(signal.SIGKILL)
            self._process.join()
            self._pipe.close()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


def _serve(values: Iterator[Any], pipe: Connection, parents_end: Connection) -> None:
    parents_end.close()
    os.dup2(2, 1)  # Whatever a library prints stays out of the table.
    try:
        while True:
            pipe.recv()
            pipe.send(next(values))
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)  # A normal exit would wait for the loader's threads.
