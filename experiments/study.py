"""Train every configuration that has no log yet, and keep its spectrum log and metrics.

python -m experiments.study [--jobs N]

An interrupted study goes on with the runs that had not finished. Weights stay in --work.
"""

import argparse
import shutil
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import specstop
from experiments.config import HERE, LOGS, SAMPLE, Config, configurations
from experiments.train import DATA, train


def complete(config: Config, work: Path, data: Path) -> str:
    run = work / config.name
    metrics = run / "metrics.csv"
    if not metrics.exists() or len(metrics.read_text().splitlines()) <= config.epochs:
        train(config, run, data)
    specstop.scan(run, log=LOGS / f"{config.name}.jsonl", jobs=1)
    shutil.copy(metrics, LOGS / f"{config.name}.csv")  # last, since it marks the run as done
    return config.name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, one core each")
    parser.add_argument("--work", type=Path, default=HERE / ".runs")
    parser.add_argument("--data", type=Path, default=DATA, help="the folder with the corpora")
    arguments = parser.parse_args()
    LOGS.mkdir(exist_ok=True)
    studied = (config for config in configurations().values() if config.name != SAMPLE)
    missing = [config for config in studied if not (LOGS / f"{config.name}.csv").exists()]
    with ProcessPoolExecutor(arguments.jobs) as pool:
        for name in pool.map(partial(complete, work=arguments.work, data=arguments.data), missing):
            print(name, flush=True)


if __name__ == "__main__":
    main()
