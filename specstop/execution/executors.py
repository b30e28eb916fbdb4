"""The executor interface, and the executor for this machine."""

import multiprocessing
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from typing import Protocol, TypeVar

from threadpoolctl import threadpool_limits

from specstop.execution.resources import REMOTE_THREADS, keep_heap_warm, usable_cores, worker_count

Task = TypeVar("Task")
Result = TypeVar("Result")

# Ctrl-C does not wake the main thread if it comes just before a wait, or goes to another thread.
# So a wait for a result ends this often, and Python then looks for a signal.
WAKE_SECONDS = 0.1


class Executor(Protocol):
    def map(
        self, work: Callable[[Task], Result], tasks: Sequence[Task], task_bytes: int
    ) -> Generator[Result, None, None]:
        """Results in any order. Closing the generator abandons the tasks that are left."""


@dataclass(frozen=True)
class Threads:
    """LAPACK releases the GIL, so threads use every core with nothing to spawn or copy."""

    jobs: int | None = None
    share_cores: bool = False  # those without a task of their own go to BLAS
    remote: bool = False

    def map(
        self, work: Callable[[Task], Result], tasks: Sequence[Task], task_bytes: int
    ) -> Generator[Result, None, None]:
        workers = min(
            len(tasks), self.jobs or worker_count(task_bytes, REMOTE_THREADS if self.remote else 1)
        )
        keep_heap_warm()
        each = max(1, (self.jobs or usable_cores()) // max(1, workers)) if self.share_cores else 1
        # Unlike those of concurrent.futures, this pool's threads do not delay an exit on Ctrl-C.
        with threadpool_limits(each, "blas"), ThreadPool(max(1, workers)) as pool:
            results = pool.imap_unordered(work, tasks)
            while True:
                try:
                    yield results.next(WAKE_SECONDS)
                except multiprocessing.TimeoutError:
                    continue
                except StopIteration:
                    return
