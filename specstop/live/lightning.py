"""specstop for Lightning."""

import math
import os
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np

from specstop.history.record import PASSES, TrainingRecord
from specstop.live.callback import Observer
from specstop.live.tracker import warn
from specstop.rules.loss_curve import BINS_AN_EPOCH
from specstop.rules.rule import Plan
from specstop.rules.verdict import Verdict

# Lightning comes as two packages, and a Trainer accepts only the Callback of its own.
if ("pytorch_lightning" in sys.modules and "lightning" not in sys.modules) or not find_spec(
    "lightning"
):
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback

__all__ = ["SpecstopCallback"]


class SpecstopCallback(Observer, Callback):
    """Logs the verdict's figures and the training loss, and ends the training on a stop.

    It looks after each epoch, counted from 0 as Lightning does, or at `every_n_steps`.
    """

    _last_step = 0
    _pace = math.inf  # steps in an epoch
    _sum: Any = 0.0
    _count = 0
    _rows: list[list[float]]
    _stopping = False
    _pending: float | None = None  # the time of a save that has not been found yet

    @property
    def state_key(self) -> str:
        return f"SpecstopCallback({self._matrix or ''})"

    def state_dict(self) -> dict[str, Any]:
        with self._harmless():
            if self.monitor and not self._saved and math.isfinite(self._pace):
                self.monitor.tracker.history.set_record(self._record())
            return self._state(record=True)
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # After a resume, or a second call of fit, the history goes on.
        self._saved = self._state(record=True) if trainer.global_step else None
        self._last_step, self._rows, self._stopping = trainer.global_step, [], False
        self._sum, self._count = 0.0, 0
        self._pace = math.inf
        if math.isfinite(batches := trainer.num_training_batches):
            self._pace = max(1, math.ceil(batches / trainer.accumulate_grad_batches))
        steps = trainer.max_steps if trainer.max_steps > 0 else math.inf
        epochs = trainer.max_epochs if (trainer.max_epochs or 0) > 0 else math.inf
        epochs = min(epochs, steps / self._pace) if math.isfinite(self._pace) else epochs
        steps, every = min(steps, epochs * self._pace), self._every_n_steps
        plan = Plan(
            steps / every if every else epochs,
            epochs,
            steps,
            math.inf,
            "every_n_steps",
            "the batch size",
        )
        savers = [c for c in trainer.checkpoint_callbacks if hasattr(c, "best_k_models")]
        self._rotates = trainer.is_global_zero and not any(c.save_top_k == -1 for c in savers)
        self._start(pl_module, "step" if every else "epoch", plan, from_zero=True)
        self._seen: set[str] = set()
        self._collect(trainer)
        if trainer.ckpt_path and os.path.exists(trainer.ckpt_path):
            self._copies.saves.setdefault(os.fspath(trainer.ckpt_path), self._time(trainer))
        if self._stop and self._final:
            warn("this job had stopped, and trains no further. Pass stop=False to go on.")
            trainer.should_stop = True

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        with self._harmless():
            self._note_loss(trainer, outputs, batch_idx)
        # While gradients accumulate, several batches end at one step.
        step, every = trainer.global_step, self._every_n_steps
        if every and step // every > self._last_step // every:
            self._last_step = step
            self._update(trainer, step)
        elif not every and batch_idx + 1 == trainer.num_training_batches:
            self._update(trainer, trainer.current_epoch)  # before any save at this step

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # A stream's epochs show only here. This is also called when a stop cuts one short.
        cut_short = trainer.should_stop or trainer.global_step == trainer.max_steps
        if not self._every_n_steps and math.isinf(self._pace) and not cut_short:
            self._update(trainer, trainer.current_epoch)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """The file is not there yet, so it is looked for at the next hook."""
        self._collect(trainer)
        self._pending = self._time(trainer)

    def on_train_batch_start(self, trainer: Any, *batch: Any, **named: Any) -> None:
        if self._pending is not None:
            self._collect(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._collect(trainer)
        if self._stopping:
            with self._harmless():
                self._save(trainer)
        if news := trainer.strategy.broadcast(self._finish() if trainer.is_global_zero else None):
            self.verdict = Verdict.from_plain(news["verdict"])

    def _time(self, trainer: Any) -> float:
        if self._every_n_steps:
            return float(trainer.global_step)
        progress = trainer.fit_loop.epoch_progress.current
        done = (
            trainer.fit_loop.epoch_loop.batch_progress.current.processed
            / trainer.num_training_batches
        )
        return float(progress.started - 1 + (done or 1))

    def _collect(self, trainer: Any) -> None:
        """Note what Lightning's own checkpoint callbacks have written since the last time."""
        time, self._pending = self._pending, None
        with self._harmless():
            for saver in trainer.checkpoint_callbacks:
                for path in (
                    *getattr(saver, "best_k_models", ()),
                    getattr(saver, "best_model_path", ""),
                ):
                    if os.path.exists(path) and path not in self._seen:
                        self._seen.add(path)
                        if time is not None and trainer.is_global_zero:
                            self._note_save(path, time)

    def _save(self, trainer: Any) -> None:
        """Unless Lightning has saved this very moment, with the stop in it."""
        time = self._time(trainer)
        if trainer.strategy.broadcast(time in self._copies.existing().values()):
            return
        folder = getattr(trainer.checkpoint_callback, "dirpath", None)
        epoch = trainer.fit_loop.epoch_progress.current.started - 1
        name = f"epoch={epoch}-step={trainer.global_step}.ckpt"
        path = os.path.join(folder or os.path.join(trainer.default_root_dir, "checkpoints"), name)
        trainer.save_checkpoint(path)
        if trainer.is_global_zero:
            self._note_save(path, time)

    def _note_loss(self, trainer: Any, outputs: Any, index: int) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if loss is None:
            return
        self._sum, self._count = self._sum + loss.detach().float().mean(), self._count + 1
        batches, gathered = trainer.num_training_batches, trainer.accumulate_grad_batches
        every = gathered * (
            trainer.log_every_n_steps
            if math.isinf(batches)
            else math.ceil(self._pace / BINS_AN_EPOCH)
        )
        if (index + 1) % max(every, 1) and index + 1 != batches:
            return
        # Lightning hands over the loss divided by the batches that it accumulates.
        mean = float(self._sum) / self._count * gathered
        self._sum, self._count = 0.0, 0
        rate = (
            float(trainer.optimizers[0].param_groups[0]["lr"]) if trainer.optimizers else math.nan
        )
        passes = trainer.current_epoch + (index + 1) / batches
        self._rows.append([trainer.global_step, passes, mean, rate])
        self._log(trainer, {"specstop/train_loss": mean, "specstop/learning_rate": rate})

    def _record(self) -> TrainingRecord:
        assert self.monitor
        record, rows = self.monitor.tracker.history.record, np.array(self._rows).reshape(-1, 4)
        self._rows = []
        if math.isinf(self._pace):  # a stream's rows have only their epoch
            for epoch in np.unique(rows[:, PASSES]):
                own = rows[:, PASSES] == epoch
                rows[own, PASSES] = (
                    np.nan
                    if self._every_n_steps
                    else epoch + np.arange(1, own.sum() + 1) / own.sum()
                )
        return record.continued(len(record), rows)

    def _log(self, trainer: Any, figures: dict[str, float]) -> None:
        """At the step that Lightning's own rows have: the last one, counted from 0."""
        for logger in trainer.loggers:
            logger.log_metrics(
                figures | {"epoch": trainer.current_epoch}, max(0, trainer.global_step - 1)
            )

    def _update(self, trainer: Any, position: int) -> None:
        news = trainer.strategy.broadcast(
            self._look(position, self._record, trainer.is_global_zero)
        )
        self._rows = []
        if self._hear(news):
            trainer.should_stop = self._stopping = True
        with self._harmless():
            if trainer.is_global_zero:
                self._protect()
            if news:
                self._log(trainer, news["figures"])
