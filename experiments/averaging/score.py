"""Score `specstop average` and its rivals on the test runs: python -m experiments.averaging.score

It adds each trained run that results.csv lacks. The product itself picks and writes the mean.
"""

import argparse
import csv
import json
import tempfile
from pathlib import Path

import specstop
from experiments.averaging.recipes import HERE
from experiments.config import Config, configurations
from experiments.scoring import PATIENCE

RESULTS = HERE / "results.csv"
COLUMNS = ("run", "method", "loss", "accuracy", "checkpoints", "reason_code")


def by_patience(losses: list[float]) -> int:
    """The index that early stopping keeps."""
    best = 0
    for index, loss in enumerate(losses):
        best = index if loss < losses[best] else best
        if index - best >= PATIENCE:
            break
    return best


def score_run(config: Config, run: Path) -> list[tuple[object, ...]]:
    from experiments.averaging.spans import Judge, checkpoints, effective, mean

    log = json.loads((run / "trainer_state.json").read_text())["log_history"]
    each = [(row["eval_loss"], row["eval_accuracy"]) for row in log if "eval_loss" in row]
    losses, paths, judge = [loss for loss, _ in each], checkpoints(run), Judge(config)
    ranked = sorted(range(len(each)), key=losses.__getitem__)
    singles = {"last": len(each) - 1, "patience": by_patience(losses), "best": ranked[0]}
    rows = [(method, *each[index], 1, "") for method, index in singles.items()]
    scored: dict[frozenset[int], tuple[float, float]] = {}
    for method, own in (("last five", range(len(each))[-5:]), ("best five", ranked[:5])):
        if (members := frozenset(own)) not in scored:
            scored[members] = judge(mean([effective(paths[index]) for index in sorted(own)]))
        rows.append((method, *scored[members], 5, ""))
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "mean" if config.init == "lora" else "mean.safetensors")
        ours = specstop.average(run, output)
        rows.append(("average", *judge(effective(output)), len(ours.checkpoints), ours.reason_code))
    return [(config.name, *row) for row in rows]


def read_results() -> list[dict[str, str]]:
    with RESULTS.open(newline="") as file:
        return list(csv.DictReader(file))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=HERE.parent / ".runs")
    work = parser.parse_args().work / "test"
    if not RESULTS.exists():
        RESULTS.write_text(",".join(COLUMNS) + "\n")
    done = {row["run"] for row in read_results()}
    for name, config in configurations(HERE / "test.csv").items():
        if name not in done and (work / name / "trainer_state.json").exists():
            rows = score_run(config, work / name)
            with RESULTS.open("a", newline="") as file:
                csv.writer(file, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    main()
