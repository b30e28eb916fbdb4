"""A run's checkpoints in order, known by a few of their weights and not by a spectrum."""

import math
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np

from specstop.analysis.checkpoint_spectra import CheckpointSpectra
from specstop.errors import CheckpointError, MatrixError
from specstop.execution.executors import Threads
from specstop.naming.targets import MatrixInfo, Target
from specstop.read.checkpoints.discovery import Run
from specstop.read.checkpoints.numbering import completed
from specstop.read.checkpoints.saved import SavedCheckpoint
from specstop.read.formats.tensor import FLOATS, Files, Tensor, as_numbers, parsing
from specstop.read.weights.loading import read_saved
from specstop.read.weights.model import Model
from specstop.read.worker import ReadJob
from specstop.run.reading import Snapshot
from specstop.spectral.spectrum import NOT_FINITE

TENSORS, EACH = 8, 8
SAMPLE = Target("a sample of the weights")
INFO = MatrixInfo(SAMPLE.key, SAMPLE.key, (TENSORS * EACH,) * 2)


class SampledCheckpoints(CheckpointSpectra):
    """That suffices to know copies and restarts, and needs no attention matrix and no base."""

    def _probe(
        self,
        run: Run,
        candidates: list[SavedCheckpoint],
        opened: dict[str, Model],
        stack: ExitStack,
    ) -> list[Target]:
        return [SAMPLE]

    def _read(self, jobs: list[ReadJob]) -> None:
        saved = [job.candidate for job in jobs]
        for snapshot in Threads(self.options.work.jobs).map(self._sampled, saved, 1):
            self.histories[SAMPLE].add(snapshot)

    def _sampled(self, saved: SavedCheckpoint) -> Snapshot:
        snapshot = Snapshot(saved.path, saved.counters, SAMPLE, numbered=saved.numbered)
        snapshot = replace(snapshot, version=saved.version, modified=saved.modified)
        try:
            with closing(Files()) as files, parsing("a checkpoint"):
                contents = read_saved(saved, self.options.read, files)
                if not (self.options.read.position_regex and saved.counters):
                    counters = completed(saved.counters, contents.numbers)
                    snapshot = replace(snapshot, counters=counters)
                sample = _sample(contents.tensors)
        except (CheckpointError, MatrixError) as error:
            return replace(snapshot, error=type(error)(error.message, error.hint))
        return replace(snapshot, matrix=INFO, eigenvalues=np.sort(sample**2), sample=sample)


def _sample(tensors: Mapping[str, Tensor]) -> np.ndarray:
    """From the middle of some tensors, which are spread from the first to the last."""
    keys = sorted(k for k, t in tensors.items() if t.dtype in FLOATS and t.stored and all(t.shape))
    sample = np.zeros((TENSORS, EACH))
    for row, index in enumerate(np.linspace(0, len(keys) - 1, min(TENSORS, len(keys)), dtype=int)):
        tensor = tensors[keys[index]]
        assert tensor.stored
        start = max(0, (size := math.prod(tensor.shape)) - EACH) // 2
        values = as_numbers(tensor.stored(start, min(size, start + EACH)), tensor.dtype)
        if np.isnan(values).any():
            raise CheckpointError(f"{NOT_FINITE} in {keys[index]!r}.", "end the span before it.")
        sample[row, : len(values)] = np.where(np.abs(values) < 1e4, values, 0)  # not a mask's
    return sample.ravel()
