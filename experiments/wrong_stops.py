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
SEEDS = range(2000, 2100)
RULES = ("auto", "loss")


def first_stop(rows: np.ndarray, rule: str = "loss") -> str | None:
    """The reason for which a job with this training record is ended, at any moment."""
    verdict = verdict_on_losses(rows, rule)
    return verdict.reason_code if verdict.should_stop else None


def own_rows(kind: Callable[[healthy_logs.Job], None], seed: int) -> np.ndarray:
    kind(job := healthy_logs.Job(seed))
    return job.rows()


def reference_rows(job: Any) -> np.ndarray:
    keys = "step", "epoch", "loss", "learning_rate"
    return np.array([[row[key] for key in keys] for row in job.state()["log_history"]])


def count(name: str, kind: str, jobs: list[np.ndarray], right: str | None) -> list[object]:
    """Of a sick kind, only a stop for the right reason counts."""
    found = [[first_stop(rows, rule) for rows in jobs] for rule in RULES]
    stops = [own.count(right) if right else sum(map(bool, own)) for own in found]
    return [name, kind, *stops, len(jobs)]


def main() -> None:
    reference, counts = runpy.run_path(str(REFERENCE)), []
    for kind in (*reference["HEALTHY"], *reference["SICK"]):
        jobs = [reference_rows(reference["made"](kind, seed)) for seed in SEEDS]
        right = reference["SICK"].get(kind)
        counts.append(count("sick" if right else "healthy", kind.__name__, jobs, right))
    for kind in healthy_logs.KINDS:
        counts.append(count("healthy", kind.__name__, [own_rows(kind, s) for s in SEEDS], None))
    with COUNTS.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([("set", "kind", *RULES, "jobs"), *counts])


if __name__ == "__main__":
    main()
