"""specstop for the Hugging Face Trainer."""

import gc
import math
import os
from typing import Any

import torch.distributed
from transformers import Trainer, TrainerCallback
from transformers.utils import is_torch_xla_available

from specstop.history.record import TrainingRecord
from specstop.live.callback import News, Observer, unit_of
from specstop.live.tracker import warn
from specstop.records import trainer_state
from specstop.records.alignment import Alignment
from specstop.records.metrics_log import MetricsLog
from specstop.records.options import RecordOptions
from specstop.rules.phases import MIN_CHECKPOINTS
from specstop.rules.rule import Plan
from specstop.rules.verdict import Verdict

__all__ = ["SpecstopCallback"]


class SpecstopCallback(Observer, TrainerCallback):
    """Logs the verdict's figures, and ends the training on a stop.

    It looks where the Trainer saves. If that is by steps and rare, it looks after each epoch.
    `every_n_steps` overrides both.
    """

    _steps: int | None = None
    _due: int | None = None  # a look that waits for this step's loss to be logged
    _epochs = 0  # that are done
    _trainer: Any = None
    _held = False

    def state(self) -> dict[str, Any]:
        """What goes into trainer_state.json, where the training record is already."""
        options = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in self._options.items()
        }
        own = {"matrix": self._matrix, "stop": self._stop, "every_n_steps": self._every_n_steps}
        return {"args": own | options, "attributes": {"_saved": self._state(record=False)}}

    @property
    def _key(self) -> str:
        """Not the class's name, under which the Trainer would replace this object on a resume."""
        return f"specstop({self._matrix or ''}, {self._rule.name})"

    def _stored(self, state: Any) -> dict[str, Any] | None:
        """Our own entry, or else one for this matrix: of another rule, or of the first release."""
        stored = state.stateful_callbacks
        entries: list[dict[str, Any]] = []
        for key in sorted(stored, key=lambda key: key == self._key):
            if key.startswith("specstop(") or key == type(self).__name__:
                entries += stored[key] if isinstance(stored[key], list) else [stored[key]]
        own = [e["attributes"]["_saved"] for e in entries if e["args"]["matrix"] == self._matrix]
        if own and isinstance(stored.get(type(self).__name__), dict):
            del stored[type(self).__name__]
        return own[-1] if own else None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._saved, self._due, self._epochs = None, None, math.floor((state.epoch or 0) + 1e-6)
        with self._harmless():
            self._saved = self._stored(state) if state.global_step else None
            self._trainer = _trainer_of(state)
        endless = state.num_train_epochs > trainer_state.ENDLESS
        saves = int(state.save_steps) if args.save_strategy == "steps" else 0
        epochs = math.inf if endless else state.num_train_epochs
        often = saves and (endless or state.max_steps // saves >= min(MIN_CHECKPOINTS, epochs + 1))
        self._steps = self._every_n_steps or (saves if often else None)
        if (unit := unit_of(self._saved)) and not self._every_n_steps:
            self._steps = (saves or int(state.save_steps)) if unit == "step" else None
        self._rotates = bool(args.save_total_limit) and args.should_save
        logs = state.max_steps / state.logging_steps if args.logging_strategy == "steps" else None
        plan = Plan(
            state.max_steps // self._steps if self._steps else epochs,
            epochs,
            (epochs if args.logging_strategy == "epoch" else 0) if logs is None else logs,
            math.inf,
            "save_steps or every_n_steps",
            "logging_steps",
        )
        self._start(kwargs["model"], "step" if self._steps else "epoch", plan)
        with self._harmless():
            if state.global_step and self.monitor:
                self._resume(args, state)
        if self._stop and self._final:
            self._hold(control)

    def _resume(self, args: Any, state: Any) -> None:
        assert self.monitor
        tracker = self.monitor.tracker
        tracker.history.set_record(self._record(state))
        self._copies.saves[self._path(args, state)] = self._time(state)
        self.verdict = self._current()

    def _hold(self, control: Any) -> None:
        """End a requeued job. The Trainer heeds a stop only after a step, so it gets no batch."""
        warn("this job had stopped, and trains no further. Pass stop=False to go on.")
        control.should_training_stop = True
        with self._harmless():
            self._trainer.get_batch_samples = lambda *_: ([], None)
            self._held = True

    def _time(self, state: Any) -> float:
        endless = state.num_train_epochs > trainer_state.ENDLESS
        return float(state.global_step if self._steps else self._epochs if endless else state.epoch)

    def _record(self, state: Any) -> TrainingRecord:
        assert self.monitor
        table = trainer_state.read("the Trainer's log", vars(state) | {"global_step": 0})
        log, pace = MetricsLog.of([table], RecordOptions()), self._options.get("steps_per_epoch")
        return Alignment(log, self.monitor.tracker.unit, (), pace).record()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        whole = math.isclose(state.epoch, round(state.epoch), abs_tol=1e-9)
        if self._steps:
            self._due = None if state.global_step % self._steps else state.global_step
        elif whole and state.num_train_epochs < trainer_state.ENDLESS:
            # Now, and not at the epoch's end, so that a save at this step holds the look.
            self._due = self._epochs = round(state.epoch)
        if not control.should_log:
            self._update(args, state, control)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "loss" in (kwargs.get("logs") or {}):
            self._update(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._held:
            control.should_save = control.should_evaluate = control.should_log = False
            return
        # A stream's epochs show only here. This is also called when a stop cuts one short.
        endless = state.num_train_epochs > trainer_state.ENDLESS
        if endless and not self._steps and not control.should_training_stop:
            self._due = self._epochs = self._epochs + 1
        self._update(args, state, control)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.is_world_process_zero:
            self._note_save(self._path(args, state), self._time(state))
            with self._harmless():
                state.stateful_callbacks[self._key] = self.state()

    def _path(self, args: Any, state: Any) -> str:
        return os.path.join(args.output_dir, f"checkpoint-{state.global_step}")

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._held:
            del self._trainer.get_batch_samples
        self._held, self._trainer = False, None
        if news := _from_rank_0(self._finish() if state.is_world_process_zero else None, args):
            self.verdict = Verdict.from_plain(news["verdict"])

    def _update(self, args: Any, state: Any, control: Any) -> None:
        position, self._due = self._due, None
        if position is None:
            return
        news = self._look(position, lambda: self._record(state), state.is_world_process_zero)
        news = _from_rank_0(news, args)
        if self._hear(news):
            control.should_training_stop = True
            # A Trainer that saves by epochs does so once the stop has ended this one.
            control.should_save |= args.save_strategy != "epoch"
        with self._harmless():
            if state.is_world_process_zero:
                self._protect()
                state.stateful_callbacks[self._key] = self.state()
            if news:
                logs = news["figures"] | {"epoch": state.epoch}
                state.log_history.append(logs | {"step": state.global_step})
                if self._trainer:
                    self._trainer.callback_handler.call_event(
                        "on_log", args, state, control, logs=logs
                    )


def _trainer_of(state: Any) -> Any:
    """A callback is not handed its Trainer, and `on_log` comes too late to reach the loggers."""
    trainers = (owner for owner in gc.get_objects() if issubclass(type(owner), Trainer))
    return next((trainer for trainer in trainers if getattr(trainer, "state", None) is state), None)


def _from_rank_0(news: News | None, args: Any) -> News | None:
    message = [news]
    if args.world_size > 1 and is_torch_xla_available():
        from torch_xla.core.xla_model import mesh_reduce

        return mesh_reduce("specstop", news, lambda of_each: of_each[0])  # type: ignore[no-any-return]
    if args.world_size > 1 and torch.distributed.is_initialized():
        torch.distributed.broadcast_object_list(message, src=0)
    return message[0]
