"""A program written against the second release, e44c4a2. It must go on working unchanged.

With that commit's package first on the path, `python -m tests.release.second_program` writes the
folder `e44c4a2` beside this file: what the program saw, and what a user stored.
"""

import json
import shutil
import tempfile
from pathlib import Path

import specstop
from specstop.cli.main import cli
from tests.release.program import invoke, names
from tests.support.models import SPECTRA, Planted
from tests.support.planted import losses, with_spectrum, write_run, write_state

STORED = Path(__file__).with_name("e44c4a2")
LIGHTNING = {"save_top_k": 1, "dirpath": "lightning"}
COLUMNS = {"loss_column": "loss", "lr_column": "learning_rate", "step_column": "step"}
RECORD = COLUMNS | {"epoch_column": "epoch", "metric": "eval_loss", "metric_goal": "min"}
COMMANDS = [
    "scan {run} --rule loss --loss-column loss --metric eval_loss --metric-goal min --check",
    "scan {run}/trainer_state.json --rule loss --steps-per-epoch 200",
    "fit {run} --at 8 --all",
    "fit {run} --at 8 --bootstrap 20 --seed 1",
    "compare {run} {run} --rule loss",
    "report {run} {run} -o {run}.html",
    "watch {run} --rule loss --timeout 60",
    "backtest {run}",
]


def make_run(folder):
    run = write_run(folder / "run", {epoch: SPECTRA[epoch] for epoch in range(1, 13)})
    evaluations = [(200 * epoch, epoch, 1 + abs(epoch - 7) / 10) for epoch in range(1, 13)]
    return write_state(run, losses(12, drop=0.3), evaluations)


def recorded(**options):
    model = Planted(8, drop=0.4)
    monitor = specstop.Monitor(model, rule="loss", steps_per_epoch=8, **options)
    for step in range(1, 36):
        model.plant(epoch := -(-step // 8))
        monitor.record(0.7**epoch, step=step, passes=step / 8, learning_rate=0.1)
        if step % 8 == 0:
            monitor.update(epoch)
    return monitor


def observe(run):
    scan = specstop.scan(run, rule="loss", **RECORD)
    results = {
        "scan": scan,
        "fit": specstop.fit(run, all=True, at=[8], bootstrap=20, seed=1),
        "fit_matrix": specstop.fit_matrix(with_spectrum(SPECTRA[30]), bootstrap=20, seed=1),
        "compare": specstop.compare([run, run], None, rule="loss", **RECORD),
        "backtest": specstop.backtest(run, **RECORD),
        "state": recorded().state_dict(),
        "plain": specstop.Verdict.from_plain(scan.verdict.as_plain()).as_plain(),
        "columns": dict.fromkeys(scan.whole().to_pandas().columns),
    }
    seen = {"attributes": sorted(names(results)), "exports": specstop.__all__}
    seen |= {"json": {}, "csv": {}}
    seen["status"] = {line: invoke(line, run).exit_code for line in COMMANDS}
    for line in COMMANDS:
        document, _ = json.JSONDecoder().raw_decode(invoke(f"{line} --json", run).stdout)
        seen["json"][line] = sorted(names(document))
        seen["csv"][line] = invoke(f"{line} --csv", run).stdout.splitlines()[0]
    seen["flags"] = {
        name: sorted(flag for option in command.params for flag in option.opts if flag[0] == "-")
        for name, command in cli.commands.items()
    }
    return seen


def store(run):
    from specstop.live import lightning, transformers
    from tests.support import trainers

    specstop.scan(run, log=STORED / "log.jsonl")
    (STORED / "monitor.json").write_text(json.dumps(recorded().state_dict()))
    # Each stops some epochs after the one that it keeps, so that one is in specstop-kept/.
    late = {"rule": "peak", "patience": 2}
    trainers.hugging_face("out", transformers.SpecstopCallback(**late), save_total_limit=1)
    shutil.copytree("out", STORED / "out", ignore=shutil.ignore_patterns("training_args.bin"))
    trainers.lightning("logs", lightning.SpecstopCallback(**late), saving=LIGHTNING)
    shutil.copytree("lightning", STORED / "lightning")


if __name__ == "__main__":
    import contextlib

    STORED.mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        made = make_run(Path())
        (STORED / "seen.json").write_text(json.dumps(observe(made)))
        store(made)
