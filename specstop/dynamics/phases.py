"""The three phases, and the window in which the default rule looks for its checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from specstop.dynamics.trajectory import Point
from specstop.settings import PAPER_X_MIN, Settings

STREAK = 5
MIN_CHECKPOINTS = 10


@dataclass(frozen=True)
class Phases:
    """Indices are into the run's points."""

    usable: int
    second: int | None = None
    third: int | None = None
    known_at: int | None = None
    reshaped: bool = False
    x_min: float = PAPER_X_MIN
    window: tuple[int, ...] = ()
    motion: float | None = None


def find_phases(points: Sequence[Point], settings: Settings) -> Phases:
    kept = [i for i, p in enumerate(points) if p.fit and p.eigenvalues[len(p.eigenvalues) // 2] > 0]
    n = len(kept)
    fixed = settings.fixed_x_min
    if n < STREAK:
        return Phases(n, x_min=fixed or PAPER_X_MIN)
    e = np.stack([points[i].eigenvalues for i in kept])
    t = np.array([points[i].time for i in kept])
    alpha = np.array([points[i].fit.alpha for i in kept])
    x_min = np.array([points[i].fit.x_min for i in kept])
    logs = np.log(e[:, e.shape[1] // 2 :])
    back = np.maximum(np.searchsorted(t, 2 * t / 3, "right") - 1, 0)
    total, recent = logs - np.median(logs[:3], 0), np.abs(logs - logs[back]).mean(1)
    tailed = (alpha < 3) & (e[:, -1] >= 10 * np.median(e, 1))
    reshaped = total.std(1) >= 0.1

    def streaks(flags):
        return [i for i in range(n - STREAK + 1) if flags[i : i + STREAK].all()]

    second = next((i for i in streaks(tailed) if alpha[i + 4] >= 0.9 * alpha[i]), None)
    if second is None:
        return Phases(n, x_min=fixed or PAPER_X_MIN)
    settled = (
        reshaped
        & (np.arange(n) >= second)
        & (recent < 0.15 * np.abs(total).mean(1))
        & (recent < 0.3)
    )
    for i in range(max(streaks(settled)[0], second + 5) if streaks(settled) else n, n - STREAK + 1):
        median = float(np.median(x_min[second:i]))
        if (x_min[i : i + STREAK] > 1.25 * median).all():
            window = [kept[j] for j in range(back[i], i + STREAK) if settled[j]]
            found = [points[j].indicator(fixed or median, settings) for j in window]
            if any(f and f.value > 0 for f in found):
                return Phases(
                    n, kept[second], kept[i], kept[i + 4], True, fixed or median, tuple(window)
                )
    window = [kept[j] for j in range(max(second, back[-1]), n) if reshaped[j]]
    median = float(np.median(x_min[second:]))
    return Phases(
        n, kept[second], None, None, bool(streaks(reshaped)), fixed or median, tuple(window)
    )
