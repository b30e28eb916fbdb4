"""Read checkpoints on an executor. A task opens a few, once each, and returns only eigenvalues."""

from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from specstop.analysis.options import WorkOptions
from specstop.checkpoints.candidates import Candidate
from specstop.checkpoints.loading import open_model
from specstop.checkpoints.model import Model
from specstop.checkpoints.options import ReadOptions
from specstop.checkpoints.positions import completed
from specstop.checkpoints.reading import Reading
from specstop.checkpoints.selection import Target
from specstop.checkpoints.storage import locate
from specstop.errors import CheckpointError, MatrixError, SpecstopError
from specstop.execution.cluster import Cluster
from specstop.execution.executors import Executor, Threads
from specstop.spectral.spectrum import NOT_FINITE, Floats, denoise, eigenvalues_on, gram, solve

# NumPy's eigvalsh holds the GIL unless one call yields more eigenvalues than this.
GIL_THRESHOLD = 500


@dataclass(frozen=True)
class Job:
    candidate: Candidate
    targets: tuple[Target, ...]
    model: Model | None = None  # if it is open already


@dataclass(frozen=True)
class Batch:
    jobs: tuple[Job, ...]
    options: ReadOptions
    device: str | None = None


def run_jobs(
    jobs: list[Job], read: ReadOptions, work: WorkOptions
) -> Generator[list[Reading], None, None]:
    """The readings of each batch as it ends, in any order."""
    if not jobs:
        return
    # Two threads keep a device busy: one reads while the other solves.
    executor: Executor = Threads(work.jobs or (2 if work.device else None))
    if work.scheduler:  # workers have a working folder of their own
        executor = Cluster(work.scheduler)
        jobs = [replace(job, candidate=job.candidate.absolute()) for job in jobs]
        config, base = (p and locate(p).absolute().path for p in (read.config, read.base))
        read = replace(read, config=config, base=base)
    shapes = [target.shape for target in jobs[0].targets if len(target.shape) == 2] or [(1, 1)]
    size = GIL_THRESHOLD // max(1, sum(map(min, shapes))) + 1
    batches = [
        Batch(tuple(jobs[i : i + size]), read, work.device) for i in range(0, len(jobs), size)
    ]
    task_bytes = 4 * 8 * max(rows * columns for rows, columns in shapes)
    done = 0
    with closing(executor.map(read_batch, batches, task_bytes)) as results:
        for readings in results:
            yield readings
            done += len({reading.path for reading in readings})
            if work.progress:
                work.progress(done, len(jobs))


def read_batch(batch: Batch) -> list[Reading]:
    done: list[Reading] = []
    waiting: dict[int, list[tuple[Reading, Floats]]] = defaultdict(list)

    def solve_waiting(width: int) -> None:
        readings, grams = zip(*waiting.pop(width), strict=True)
        for reading, values in zip(readings, solve(grams), strict=True):
            done.append(replace(reading, eigenvalues=denoise(values, reading.matrix.shape)))

    for job in batch.jobs:
        for reading, model in _open(job, batch.options):
            try:
                if model is None:
                    done.append(reading)
                    continue
                target = model.find(reading.target)
                info = model.describe(target)
                described, width = replace(reading, matrix=info), min(info.shape)
                if batch.device:
                    values = eigenvalues_on(batch.device, model.read(target))
                    done.append(replace(described, eigenvalues=values))
                    continue
                waiting[width].append((described, gram(model.read(target))))
            except (CheckpointError, MatrixError) as error:
                done.append(_failed(reading, error))
                continue
            if len(waiting[width]) * width > GIL_THRESHOLD:
                solve_waiting(width)
    for width in [width for width, group in waiting.items() if group]:
        solve_waiting(width)
    return done


def _open(job: Job, options: ReadOptions) -> Iterator[tuple[Reading, Model | None]]:
    """A blank reading for each target with the open model, or a failed one with none."""
    candidate = job.candidate
    blanks = [
        Reading(
            candidate.path,
            candidate.stamp,
            target,
            numbered=candidate.numbered,
            version=candidate.version,
            modified=candidate.modified,
        )
        for target in job.targets
    ]
    with ExitStack() as stack:
        try:
            model = job.model or stack.enter_context(open_model(candidate, options))
        except (CheckpointError, MatrixError) as error:
            yield from ((_failed(blank, error), None) for blank in blanks)
            return
        # A position that the user's own pattern found is not for the file to overrule.
        trusted = options.position_regex and candidate.stamp
        stamp = candidate.stamp if trusted else completed(candidate.stamp, model.numbers)
        for blank in blanks:
            yield replace(blank, stamp=stamp, notes=model.notes), model


def _failed(reading: Reading, error: SpecstopError) -> Reading:
    message = error.message
    if NOT_FINITE in message:
        message = f"{NOT_FINITE} in {reading.target.key!r}."
    # A new error, since the one that was raised keeps its frames and their arrays alive.
    return replace(reading, error=type(error)(message, error.hint))
