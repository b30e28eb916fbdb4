"""The cores and memory that this process may really use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
REMOTE_THREADS = 8  # they mostly wait for the network
PROC = Path("/proc")


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _groups(controller: str) -> Iterator[Path]:
    """This process's control group and those above it, in version 2 and in version 1."""
    yield from (CGROUPS, CGROUPS / controller)
    for line in _words(PROC / "self/cgroup"):
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            top = CGROUPS / controller if controllers else CGROUPS
            yield from (top / group for group in (own, *own.parents))


def usable_cores() -> int:
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for group in _groups("cpu"):
        quota = _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and quota[0].isdecimal():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return max(1, cores)


def usable_memory() -> float:
    """In bytes; infinite where the system does not say."""
    limits = [math.inf]
    if "MemAvailable:" in (info := _words(PROC / "meminfo")):
        limits.append(1024 * int(info[info.index("MemAvailable:") + 1]))
    elif "SC_PHYS_PAGES" in getattr(os, "sysconf_names", ()):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for group in _groups("memory"):
        stated = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        limits += [int(word) for word in stated if word.isdecimal()]
    return min(limits)


def worker_count(task_bytes: int, least: int = 1) -> int:
    """One for each core, or `least`, as far as three quarters of the memory reach."""
    return max(1, int(min(max(least, usable_cores()), 0.75 * usable_memory() / max(1, task_bytes))))


def keep_heap_warm() -> None:
    """Stop glibc from returning each matrix's memory and faulting it in again for the next.

    It keeps freed blocks up to the size of the largest that it has unmapped, so unmap a large one.
    """
    bytes(16 * 2**20)


def open_files_allowed() -> int:
    """How many files one task may hold open: a quarter of the process's limit."""
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 512
    return min(128, limit // 4) if limit > 0 else 128
