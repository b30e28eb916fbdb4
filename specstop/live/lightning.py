"""specstop for Lightning."""

import sys
from importlib.util import find_spec
from typing import Any

from specstop.live.callback import Observer

# Lightning comes as two packages, and a Trainer accepts only the Callback of its own.
if ("pytorch_lightning" in sys.modules and "lightning" not in sys.modules) or not find_spec(
    "lightning"
):
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback

__all__ = ["SpecstopCallback"]


class SpecstopCallback(Observer, Callback):
    """Logs the spectrum's figures and ends the training on a stop.

    It looks after each epoch, counted from 0 as Lightning does, or at `every_n_steps`.
    """

    _last_step = 0

    @property
    def state_key(self) -> str:
        return f"SpecstopCallback({self._matrix or ''})"

    def state_dict(self) -> dict[str, Any]:
        return self._history()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.global_step:  # a resume, or a second call of fit
            self._saved = self._history()
        self._last_step = trainer.global_step
        self._start(pl_module, "step" if self._every_n_steps else "epoch", from_zero=True)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *batch: Any, **named: Any) -> None:
        # While gradients accumulate, several batches end at one step.
        step, every = trainer.global_step, self._every_n_steps
        if every and step // every > self._last_step // every:
            self._last_step = step
            self._update(trainer, step)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if not self._every_n_steps:
            self._update(trainer, trainer.current_epoch)

    def _update(self, trainer: Any, position: int) -> None:
        news = trainer.strategy.broadcast(self._look(position, decides=trainer.is_global_zero))
        for logger in trainer.loggers if news.figures else ():
            logger.log_metrics(news.figures | {"epoch": trainer.current_epoch}, trainer.global_step)
        if self._must_stop(news):
            trainer.should_stop = True
