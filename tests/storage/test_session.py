"""Requests to a store take turns, and one that is called off gives up its turn."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from stoker._storage.clients import CONNECTIONS
from stoker._storage.session import Session

URL = "s3://bucket/key"


async def answer(value, client):
    return value


def fill(session):
    """Takes every turn with a request that never ends."""
    begun = threading.Semaphore(0)

    async def hang(client):
        begun.release()
        await asyncio.Event().wait()

    futures = [session.start(hang, URL) for _ in range(CONNECTIONS)]
    assert all(begun.acquire(timeout=60) for _ in futures)
    return futures


def test_requests_from_many_threads_all_get_their_turn():
    session, running, counts = Session(None), set(), []

    async def request(number, client):
        running.add(number)
        counts.append(len(running))
        await asyncio.sleep(0.02)
        running.remove(number)
        return number

    with ThreadPoolExecutor(4) as pool:
        futures = list(pool.map(lambda n: session.start(partial(request, n), URL), range(1000)))
    assert [future.result(60) for future in futures] == list(range(1000))
    assert max(counts) <= CONNECTIONS


def test_calling_off_frees_a_turn_and_drops_what_waits():
    session, made = Session(None), []

    async def unwanted(client):
        made.append(client)

    hanging = fill(session)
    dropped, wanted = session.start(unwanted, URL), session.start(partial(answer, 7), URL)
    assert dropped.cancel()
    assert not wanted.done()
    assert hanging[0].cancel()
    assert wanted.result(60) == 7
    assert made == []
    assert all(future.cancel() for future in hanging)
    assert all(future.cancel() for future in fill(session))
