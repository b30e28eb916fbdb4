"""specstop for the Hugging Face Trainer."""

import inspect
import math
import os
from typing import Any

import torch.distributed
from transformers import TrainerCallback
from transformers.trainer_callback import CallbackHandler, ExportableState

from specstop.dynamics.phases import MIN_CHECKPOINTS
from specstop.live.callback import Observer

__all__ = ["SpecstopCallback"]


class SpecstopCallback(Observer, TrainerCallback, ExportableState):
    """Logs the spectrum's figures and ends the training on a stop.

    It looks at every `save_steps` if the run saves by steps at least ten times, so that the
    recommendation is a checkpoint; otherwise after each epoch. `every_n_steps` overrides both.
    """

    _steps: int | None = None

    def state(self) -> dict[str, Any]:
        """Saved in trainer_state.json; the Trainer may rebuild the callback from `args`."""
        options = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in self._options.items()
        }
        own = {"matrix": self._matrix, "stop": self._stop, "every_n_steps": self._every_n_steps}
        return {"args": own | options, "attributes": {"_saved": self._history()}}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        saves = (
            args.save_strategy == "steps" and state.max_steps >= MIN_CHECKPOINTS * state.save_steps
        )
        self._steps = self._every_n_steps or (int(state.save_steps) if saves else None)
        # A resumed Trainer loads this whether or not it restores its callbacks.
        stored = state.stateful_callbacks.setdefault(type(self).__name__, self.state())
        entries = [stored] if isinstance(stored, dict) else stored
        own = [entry for entry in entries if entry["args"]["matrix"] == self._matrix]
        self._saved = own[-1]["attributes"]["_saved"] if own and state.global_step else None
        self._start(kwargs["model"], "step" if self._steps else "epoch")

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._steps and state.global_step % self._steps == 0:
            self._update(state.global_step, args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # This is also called when max_steps or a stop cuts an epoch short.
        if not self._steps and math.isclose(state.epoch, round(state.epoch), abs_tol=1e-6):
            self._update(round(state.epoch), args, state, control)

    def _update(self, position: int, args: Any, state: Any, control: Any) -> None:
        message = [self._look(position, decides=state.is_world_process_zero)]
        if args.world_size > 1 and torch.distributed.is_initialized():
            torch.distributed.broadcast_object_list(message, src=0)
        if (news := message[0]) is None:
            return
        if news.figures:
            logs = news.figures | {"epoch": state.epoch}
            state.log_history.append(logs | {"step": state.global_step})
            if handler := _calling_handler():
                handler.call_event("on_log", args, state, control, logs=logs)
        if self._must_stop(news):
            control.should_training_stop = True


def _calling_handler() -> Any:
    """The Trainer's list of callbacks, among them its loggers.

    A callback is handed neither that nor the Trainer, and additions made in `on_log` come too
    late: TensorBoard and W&B are called before the user's callbacks.
    """
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), CallbackHandler):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None
