"""The published tables of `specstop average`, from results.csv."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import mean

from experiments.averaging.recipes import HERE
from experiments.averaging.score import read_results
from experiments.config import Config, configurations
from experiments.scoring import PATIENCE

CAP = 0.25  # of one run's regret
Rows = Iterator[tuple[str, ...]]
METHODS = {
    "average": "**`specstop average`**",
    "last": "The last checkpoint",
    "last five": "The mean of the last five",
    "patience": f"Patience {PATIENCE}, with validation",
    "best": "The best checkpoint, with validation",
    "best five": "The mean of the five best, with validation",
}
GROUPS: dict[str, Callable[[Config], bool]] = {
    "From scratch": lambda c: not c.task.startswith("tune"),
    "A language model, fine-tuned": lambda c: c.task in ("tune-gpt", "tune-pythia"),
    "A classifier with a new head": lambda c: c.task == "tune-bert",
    "With LoRA": lambda c: c.init == "lora",
    "At a constant rate": lambda c: c.schedule == "constant",
    "At a decaying rate": lambda c: c.schedule != "constant",
}


class Scores:
    """Each method against each run's best checkpoint, by run."""

    def __init__(self) -> None:
        rows = read_results()
        best = {row["run"]: row for row in rows if row["method"] == "best"}
        self.regret: dict[str, dict[str, float]] = defaultdict(dict)
        self.accuracy: dict[str, dict[str, float]] = defaultdict(dict)
        for row in rows:
            method, run = row["method"], row["run"]
            self.regret[method][run] = float(row["loss"]) / float(best[run]["loss"]) - 1
            self.accuracy[method][run] = float(row["accuracy"]) - float(best[run]["accuracy"])
        self.runs = list(best)

    def mean_regret(self, method: str, runs: list[str]) -> float:
        return mean(min(CAP, self.regret[method][run]) for run in runs)

    def beats_best(self, method: str, runs: list[str]) -> float:
        """By more than the rounding of a loss."""
        return mean(self.regret[method][run] < -1e-4 for run in runs)

    def worse_than_last(self, method: str) -> float:
        return mean(self.regret[method][run] > self.regret["last"][run] + 0.02 for run in self.runs)


def signed(share: float, digits: int = 1) -> str:
    return f"{100 * share:+.{digits}f}".replace("-", "−") if share else "0"


def methods(scores: Scores) -> Rows:
    yield "", "Regret", "Beats the best checkpoint", "Accuracy, in points"
    for method, label in METHODS.items():
        regret, beats = (f(method, scores.runs) for f in (scores.mean_regret, scores.beats_best))
        accuracy = mean(scores.accuracy[method].values())
        yield label, f"{signed(regret)}%", f"{beats:.0%}", signed(accuracy, 2)


def targets(scores: Scores) -> Rows:
    regret, beats = (f("average", scores.runs) for f in (scores.mean_regret, scores.beats_best))
    worse = scores.worse_than_last("average")
    yield f"On {len(scores.runs)} runs", "Measured", "Target", "Met"
    for *row, met in (
        ("Mean regret", f"{signed(regret)}%", "−1.5%", regret <= -0.015),
        ("It beats the best checkpoint", f"{beats:.0%}", "60%", beats >= 0.6),
        ("Over 2 points worse than the last", f"{worse:.0%}", "3% at most", worse <= 0.03),
    ):
        yield *row, "yes" if met else "**no**"


def groups(scores: Scores) -> Rows:
    configs = configurations(HERE / "test.csv")
    chosen = {label: [r for r in scores.runs if fits(configs[r])] for label, fits in GROUPS.items()}
    overfit = [run for run in scores.runs if scores.regret["last"][run] > 0.02]
    chosen["Ends over 2% above its best"] = overfit
    chosen["Does not"] = [run for run in scores.runs if run not in overfit]
    yield "Kind of run", "Runs", "Regret of the last", "Of `average`", "Beats the best checkpoint"
    for label, runs in chosen.items():
        regrets = (f"{signed(scores.mean_regret(method, runs))}%" for method in ("last", "average"))
        yield label, str(len(runs)), *regrets, f"{scores.beats_best('average', runs):.0%}"
