"""The CPU time of one S3 read, beside obstore's, and whether each can read in a forked child.

Usage: python benchmarks/s3_reads.py [ROUNDS]

It needs rclone, which serves the objects on loopback. obstore is left out unless it is installed.
"""

import asyncio
import importlib.util
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import servers

from stoker._storage.location import Location

_OBJECTS, _BYTES, _AT_ONCE = 500, 110_000, 64
_HANG_SECONDS = 5

# Reads that many objects.
Reader = Callable[[int], None]


def stoker_reader(port: int) -> Reader:
    folder = Location.of("s3://bucket", servers.s3_options(port))
    blobs = [child.blob for child in folder.children()]

    def read(count: int) -> None:
        futures = [folder.storage.fetch(blob, 0, -1) for blob in blobs[:count]]
        assert all(len(future.result()) == _BYTES for future in futures)

    return read


def obstore_reader(port: int) -> Reader:
    """It reads whole objects, since it refuses rclone's answers to ranged requests."""
    from obstore.store import S3Store

    async def read(count: int) -> None:
        store = S3Store(
            "bucket",
            access_key_id=servers.KEY,
            secret_access_key=servers.SECRET,
            region="us-east-1",
            endpoint=f"http://127.0.0.1:{port}",
            client_options={"allow_http": True},
        )
        numbers = iter(range(count))

        async def connection() -> None:
            for number in numbers:
                response = await store.get_async(f"{number}.jpg")
                assert len(bytes(await response.bytes_async())) == _BYTES

        await asyncio.gather(*(connection() for _ in range(_AT_ONCE)))

    return lambda count: asyncio.run(read(count))


def microseconds(read: Reader) -> float:
    start = time.process_time()
    read(_OBJECTS)
    return (time.process_time() - start) / _OBJECTS * 1e6


def works_after_fork(read: Reader) -> bool:
    if (child := os.fork()) == 0:
        signal.alarm(_HANG_SECONDS)
        try:
            read(1)
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def main() -> None:
    rounds = int(sys.argv[1]) if len(sys.argv) > 1 else 5
    with tempfile.TemporaryDirectory() as root:
        (bucket := Path(root, "bucket")).mkdir()
        for number in range(_OBJECTS):
            (bucket / f"{number}.jpg").write_bytes(os.urandom(_BYTES))
        with servers.rclone("s3", Path(root)) as port:
            readers = {"stoker": stoker_reader(port)}
            if importlib.util.find_spec("obstore"):
                readers["obstore"] = obstore_reader(port)
            # The first round only warms up.
            taken = [[microseconds(read) for read in readers.values()] for _ in range(rounds + 1)]
            for (name, read), *times in zip(readers.items(), *taken[1:], strict=True):
                fork = "works" if works_after_fork(read) else "fails or hangs"
                print(
                    f"{name}: {statistics.median(times):.0f} us of CPU a read; after fork, {fork}"
                )


if __name__ == "__main__":
    main()
