"""Where tasks run: threads on this machine, or a Dask cluster."""

from specstop.execution.cluster import Cluster
from specstop.execution.executors import Executor, Threads
from specstop.options import WorkOptions


def executor(work: WorkOptions, share_cores: bool = False, remote: bool = False) -> Executor:
    if work.scheduler:
        return Cluster(work.scheduler)
    # Two threads keep a device busy: one reads while the other solves.
    return Threads(work.jobs or (2 if work.device else None), share_cores, remote)
