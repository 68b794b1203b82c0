"""Decoding pictures on every core, in order, and one batch ahead of the caller."""

import multiprocessing
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import loky
from PIL import Image

from fastlife_export.batches import Batch, Format, joined, read_pictures
from fastlife_export.pictures import detached
from fastlife_export.workers import start_worker

MANY_FILES = 5000  # from here on, processes repay their start
MAX_WORKERS = 16
THREAD_JOB = 4  # pictures
PROCESS_JOB = 256
JOB_BYTES = 2**23
AHEAD_BYTES = 2**28


class _Job(NamedTuple):
    pictures: list[Any]
    size: int  # the bytes that they take in memory


def decoded(pictures: Iterable[Any], form: Format, files: int = 0) -> Iterator[Batch]:
    """`files` is their number, if they are all files. They are drawn from `pictures` in the caller's thread.

    Decoders release the GIL, so threads suit photos. Most of the work on a small file is Python's, and needs processes.
    """
    workers = min(loky.cpu_count(), MAX_WORKERS)
    may_start_processes = workers > 1 and not multiprocessing.current_process().daemon
    pool: Executor
    if files >= MANY_FILES and form.view is None and may_start_processes:
        pool = loky.ProcessPoolExecutor(workers, initializer=start_worker)
        job_length = PROCESS_JOB
    else:
        pool = ThreadPoolExecutor(workers)
        job_length = THREAD_JOB
    ahead = max(form.batch // job_length, 2 * workers)
    with pool:
        yield from _regrouped(_results(pool, _jobs(pictures, job_length), form, ahead), form.batch)


def _jobs(pictures: Iterable[Any], length: int) -> Iterator[_Job]:
    some = []
    size = 0
    for picture in map(detached, pictures):
        some.append(picture)
        size += _size(picture)
        if len(some) == length or size >= JOB_BYTES:
            yield _Job(some, size)
            some = []
            size = 0
    if some:
        yield _Job(some, size)


def _size(picture: Any) -> int:
    if isinstance(picture, str):
        return 0
    if isinstance(picture, Image.Image):
        return 4 * picture.width * picture.height
    return len(picture) if isinstance(picture, bytes) else getattr(picture, "nbytes", 0)


def _results(pool: Executor, jobs: Iterable[_Job], form: Format, ahead: int) -> Iterator[Batch]:
    futures: deque[Future[Batch]] = deque()
    sizes: deque[int] = deque()
    try:
        for job in jobs:
            futures.append(pool.submit(read_pictures, job.pictures, form))
            sizes.append(job.size)
            while len(futures) > ahead or sum(sizes) > AHEAD_BYTES:
                sizes.popleft()
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        for future in futures:
            future.cancel()


def _regrouped(parts: Iterable[Batch], length: int) -> Iterator[Batch]:
    held = []
    count = 0
    for part in parts:
        held.append(part)
        count += len(part)
        if count >= length:
            yield joined(held)
            held = []
            count = 0
    if held:
        yield joined(held)
