"""One matrix of a model that is training."""

from dataclasses import replace
from typing import Any

import numpy as np

from specstop.commands.results import NO_MATRIX
from specstop.commands.run_summary import assumptions
from specstop.errors import MatrixError
from specstop.naming.targets import Target, choose
from specstop.options import Options
from specstop.read.checkpoints.numbering import Counters
from specstop.read.weights.live import live_model
from specstop.read.weights.loading import about
from specstop.rules import rule_class
from specstop.run.reading import Snapshot, sample_of
from specstop.spectral.spectrum import NOT_FINITE, Floats, eigenvalues, eigenvalues_on

STAND_IN = Target("none")  # for a model whose matrix cannot be read, and need not be


class LiveMatrix:
    """With `optional`, a default matrix that cannot be read is left out, if the rule can do so."""

    def __init__(self, module: Any, name: str | None, options: Options, optional: bool) -> None:
        self._module, self._options = module, options
        self.warnings: tuple[str, ...] = ()
        self._notes: tuple[str, ...] = ()
        rule = rule_class(options.settings.rule)
        try:
            with about("the model"):
                self._choose(name)
        except MatrixError as error:
            if name:
                raise
            if rule.reads_weights and not (optional and rule.works_without_weights):
                hint = f"{error.hint} Or pass rule='loss', which needs no matrix."
                raise MatrixError(error.message, hint) from None
            self.target = STAND_IN
            self.info = replace(NO_MATRIX, name=STAND_IN.key, key=STAND_IN.key, shape=(1, 1))
            cause = error.message.splitlines()[0]
            self.warnings = (f"the weights are left out: {cause}",) * rule.reads_weights

    def _choose(self, name: str | None) -> None:
        model = live_model(self._module, self._options.read)
        self.target = choose(name, model.targets)
        self.info, self._notes = model.describe(self.target), model.notes
        if model.notes:  # an adapter that cannot be merged must fail now, not later
            model.read(self.target)
        frozen = model.remark_if_frozen(self.target)
        self.warnings = (*model.notes, *assumptions(self.info), *filter(None, [frozen]))

    def read(self) -> Floats:
        """If the matrix is sharded this is a collective gather, so every process calls it."""
        if self.target is STAND_IN:
            return np.ones((1, 1))
        with about("the model"):
            model = live_model(self._module, self._options.read)
            return model.read(model.find(self.target))

    def snapshot(self, counters: Counters, weights: Floats) -> Snapshot:
        snapshot = Snapshot("", counters, self.target, notes=self._notes)
        try:
            device = self._options.work.device
            values = eigenvalues_on(device, weights) if device else eigenvalues(weights)
        except MatrixError:
            return replace(snapshot, error=MatrixError(f"{NOT_FINITE}."))
        return replace(snapshot, matrix=self.info, eigenvalues=values, sample=sample_of(weights))

    def is_in(self, snapshot: Snapshot) -> bool:
        same_shape = snapshot.matrix is None or snapshot.matrix.shape == self.info.shape
        return snapshot.target.identity == self.target.identity and same_shape

    def frozen_warning(self) -> str | None:
        """What to say if it has not changed between two checks."""
        if self.target is STAND_IN:
            return None
        targets = live_model(self._module, self._options.read).targets
        others = [t for t in targets if t.name and t.trains and t.identity != self.target.identity]
        advice = f"Try {others[-1].label}." if others else "No other attention matrix trains."
        return f"{self.info.name} has not changed since the first check. {advice}"
