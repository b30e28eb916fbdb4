"""Time specstop and its baselines as whole processes, check that they agree, and print ratios.

Needs the `benchmark` extra and 17 GB of temporary disk. This process stays small, since a child's
peak memory counts from its parent's.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from specstop.execution.resources import usable_cores

REPEATS = 5


@dataclass(frozen=True)
class Timing:
    seconds: float
    megabytes: float
    output: Any


def timed(*words: object) -> Timing:
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
        started = time.perf_counter()
        child = subprocess.Popen(
            [sys.executable, "-m", *map(str, words)], stdout=out, stderr=errors
        )
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - started
        out.seek(0), errors.seek(0)
        if status:
            sys.exit(f"{words} failed:\n{errors.read().decode()[-2000:]}")
        unit = 1e6 if sys.platform == "darwin" else 1e6 / 1024
        return Timing(seconds, usage.ru_maxrss / unit, json.loads(out.read() or "null"))


def side_by_side(*commands: Sequence[object], repeats: int = REPEATS) -> list[Timing]:
    """The median run of each command. They take turns, so that they share the machine's moods."""
    rounds = [[timed(*command) for command in commands] for _ in range(repeats)]
    return [
        sorted(runs, key=lambda run: run.seconds)[repeats // 2]
        for runs in zip(*rounds, strict=True)
    ]


def specstop(*words: object) -> tuple[object, ...]:
    return "specstop", *words, "--json"


def baseline(*words: object) -> tuple[object, ...]:
    return "benchmarks.baselines", *words


def agree(ours: Timing, theirs: Timing, tolerance: float = 1e-9) -> None:
    rows = ours.output["checkpoints"]
    for row, largest in zip(rows, theirs.output["lambda_max"], strict=True):
        if not math.isclose(row["lambda_max"], largest, rel_tol=tolerance):
            sys.exit(f"λ_max differs at {row['path']}: {row['lambda_max']} against {largest}")
    if alphas := theirs.output.get("alpha"):
        # Their KS distance is one-sided and their tails may be shorter, so x_min may differ.
        gap = median(abs(row["fit"]["alpha"] / a - 1) for row, a in zip(rows, alphas, strict=True))
        if gap > 0.05:
            sys.exit(f"α differs by a median of {gap:.1%}")


def line(work: str, figures: str, result: str, target: str, met: bool) -> None:
    print(
        f"| {work} | {figures} | {result} | {target} | {'yes' if met else '**no**'} |", flush=True
    )


def within(work: str, ours: Timing, theirs: Timing, limit: float) -> None:
    ratio, figures = ours.seconds / theirs.seconds, f"{ours.seconds:.2f} s / {theirs.seconds:.2f} s"
    inner = theirs.output.get("seconds")
    alone = f" ({ours.seconds / inner:.2f}×)" if inner else ""
    line(work, figures, f"{ratio:.2f}×{alone}", f"at most {limit:g}×", ratio <= limit)


def paper(folder: Path) -> None:
    log = folder / "log.jsonl"
    timed(*specstop("scan", folder / "pt", "--log", log))
    bare, pt, safetensors, logged = side_by_side(
        baseline("bare", folder),
        *(specstop("scan", folder / source) for source in ("pt", "safetensors", log.name)),
    )
    for name, ours in (("`.pt`", pt), ("safetensors", safetensors), ("a log", logged)):
        agree(ours, bare)
        if ours is not logged:
            within(f"205 checkpoints as {name}, against the bare solves", ours, bare, 2)
    for name, least in (("WeightWatcher", 5), ("powerlaw", 30)):
        theirs = timed(*baseline(name.lower(), folder))
        agree(pt, theirs, tolerance=1e-4)
        ratio, figures = theirs.seconds / pt.seconds, f"{pt.seconds:.2f} s / {theirs.seconds:.1f} s"
        line(
            f"the `.pt` run, against the {name} loop",
            figures,
            f"{ratio:.1f}× faster",
            f"{least}× faster",
            ratio >= least,
        )
    (tenfold,) = side_by_side(specstop("scan", folder / "tenfold"), repeats=1)
    within("2,050 checkpoints, against 205", tenfold, safetensors, 11)
    figures = f"{logged.seconds:.2f} s / {bare.seconds:.2f} s"
    ratio = logged.seconds / bare.seconds
    print(f"| the log of 205, against the bare solves | {figures} | {ratio:.2f}× | | |")


def wide(folder: Path) -> None:
    ours, bare = side_by_side(specstop("scan", folder), baseline("bare", folder), repeats=3)
    agree(ours, bare)
    within("12 checkpoints of width 2048, against the bare solves", ours, bare, 1.25)


def survey(folder: Path) -> None:
    ours, bare = side_by_side(specstop("survey", folder), baseline("bare", folder), repeats=3)
    timed(*specstop("survey", folder, "--log", folder / "log.jsonl"))
    with (folder / "log.jsonl").open() as log:
        largest = sorted(json.loads(row)["eigenvalues"][-1] for row in log)
    pairs = zip(largest, sorted(bare.output["lambda_max"]), strict=True)
    if len(ours.output["matrices"]) != 27 or not all(math.isclose(a, b) for a, b in pairs):
        sys.exit("the survey's eigenvalues differ from the bare solves")
    within("`survey` of 27 matrices in 50 checkpoints, against the bare solves", ours, bare, 1.5)


def memory(folder: Path) -> None:
    workers = min(2, usable_cores())
    limit = 200 + workers * 4 * 8 * 2048**2 / 1e6
    bare = timed(*baseline("bare", folder))
    for form in ("pt", "safetensors"):
        ours = timed(*specstop("scan", folder / form))
        agree(ours, bare)
        work = f"peak memory: 2 GB checkpoints as `.{form}`, width 2048, {workers} workers"
        line(work, "", f"{ours.megabytes:.0f} MB", f"under {limit:.0f} MB", ours.megabytes < limit)


def calibration(folder: Path) -> None:
    ours, theirs = side_by_side(specstop("calibrate-C"), baseline("draw_and_sort"))
    within("`calibrate-C`, against drawing and sorting", ours, theirs, 3)


def main() -> None:
    parts: dict[str, Callable[[Path], None]] = {
        f.__name__: f for f in (paper, wide, survey, memory, calibration)
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled
    chosen = parser.parse_args().only or parts
    print(f"{usable_cores()} cores\n")
    print("| Work | specstop / baseline | Result | Target | Met |\n" + "|---" * 5 + "|")
    for name in chosen:
        with tempfile.TemporaryDirectory() as folder:
            if name != "calibration":
                timed("benchmarks.workloads", name, folder)
                os.sync()  # or the writing would go on during the timing
            parts[name](Path(folder))


main()
