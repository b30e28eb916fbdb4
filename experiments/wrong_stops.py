"""Count the stops of simulated jobs, and write wrong_stops.csv: python -m experiments.wrong_stops

The reference kinds come from ../shared/healthy.py. The loss rule was tuned on its seeds 0 to 99.
"""

import csv
import runpy
from collections.abc import Callable
from typing import Any

import numpy as np

from experiments import healthy_logs
from experiments.config import HERE
from experiments.replays import verdict_on_losses

REFERENCE = HERE.parent.parent / "shared" / "healthy.py"
COUNTS = HERE / "wrong_stops.csv"
SEEDS = range(1000, 1100)


def first_stop(rows: np.ndarray) -> str | None:
    """The reason for which a job with this training record is ended, at any moment."""
    verdict = verdict_on_losses(rows)
    return verdict.reason_code if verdict.should_stop else None


def own_rows(kind: Callable[[healthy_logs.Job], None], seed: int) -> np.ndarray:
    kind(job := healthy_logs.Job(seed))
    return job.rows()


def reference_rows(job: Any) -> np.ndarray:
    keys = "step", "epoch", "loss", "learning_rate"
    return np.array([[row[key] for key in keys] for row in job.state()["log_history"]])


def main() -> None:
    reference, counts = runpy.run_path(str(REFERENCE)), []
    for kind in (*reference["HEALTHY"], *reference["SICK"]):
        found = [first_stop(reference_rows(reference["made"](kind, seed))) for seed in SEEDS]
        right = reference["SICK"].get(kind)
        stops = found.count(right) if right else sum(map(bool, found))
        counts.append(("sick" if right else "reference", kind.__name__, stops))
    for kind in (*healthy_logs.MENDED, *healthy_logs.KINDS):
        stops = sum(bool(first_stop(own_rows(kind, seed))) for seed in SEEDS)
        counts.append(("mended" if kind in healthy_logs.MENDED else "later", kind.__name__, stops))
    with COUNTS.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerows([("set", "kind", "stops", "jobs"), *((*c, len(SEEDS)) for c in counts)])


if __name__ == "__main__":
    main()
