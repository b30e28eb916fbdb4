"""A program written against the first release, 6fb81ad. It must go on working unchanged.

With that commit on PYTHONPATH, `python -m tests.release.program` writes the folder `6fb81ad`
beside this file: what the program saw, and what a user stored.
"""

import dataclasses
import inspect
import json
import shutil
import tempfile
from pathlib import Path

from click.testing import CliRunner

import specstop
from specstop.cli.main import cli
from tests.support.models import SPECTRA, Planted
from tests.support.planted import with_spectrum, write_run

STORED = Path(__file__).with_name("6fb81ad")
STORED_EPOCHS = 12
SHARED = {
    **{"rule": "window", "x_min": "auto", "C": 2.0, "p_threshold": 0.1, "min_tail": 10},
    **{"glob": "epoch_*", "position_regex": r"_(?P<epoch>\d+)", "within": None, "config": None},
    **{"heads": 4, "kv_heads": None, "layout": "stacked", "base": None},
    **{"log": None, "jobs": 1, "scheduler": None, "device": None, "progress": None},
}
COMMANDS = [
    "scan {run} --rule window",
    "scan {run} --rule peak --x-min 0.2 --C 2 --all --check",
    "scan {run} --rule window --matrix *.v",
    "fit {run} --at 30 --p-threshold 0.2 --min-tail 12",
    "calibrate-C --alpha 2,3 --n-tail 20 --trials 30 --seed 1 --quantile 0.9",
    "matrices {run} --all",
    "survey {run} --rule window --every 2",
    "report {run} --rule window -o {run}.html",
    "watch {run} --rule peak --interval 1 --timeout 60 --patience 3",
    "backtest {run} --metric val_loss",
]
ENDINGS = [
    "scan {run} --glob epoch_?.safetensors",
    "scan {run} --glob epoch_?.safetensors --check",
    "scan {run}/absent",
    "scan {run} --no-such-flag",
    "watch {run}/absent --timeout 0.01",
]


def make_run(folder):
    run = write_run(folder / "run", SPECTRA)
    (run / "epoch_61.safetensors").touch()
    rows = "".join(f"{epoch},{1 + abs(epoch - 20) / 100}\n" for epoch in SPECTRA)
    (run / "metrics.csv").write_text("epoch,val_loss\n" + rows)
    return run


def names(value, prefix=""):
    """The path of every key of a document, or of every public attribute of a result."""
    if isinstance(value, list | tuple):
        return {name for item in value for name in names(item, prefix)}
    if dataclasses.is_dataclass(value):
        value = {name: getattr(value, name) for name in dir(value) if name[0] != "_"}
    if not isinstance(value, dict):
        return set()
    return {
        name
        for key, item in value.items()
        for name in (f"{prefix}{key}", *names(item, f"{prefix}{key}."))
    }


def calls(run):
    named = {"metrics": run / "metrics.csv", "metric": "val_loss"}
    pace = {"interval": 1, "timeout": 60, "patience": 5, "on_checkpoint": len, "on_notice": len}
    cells = {"alpha": 2, "n_tail": [20], "trials": 30, "seed": 1, "quantile": 0.9, "progress": max}
    model = Planted()
    model.plant(30)
    monitor = specstop.Monitor(model, "en.0.s.a.v", unit="step", patience=5, **SHARED)
    return {
        "scan": specstop.scan(run, "en.0.s.a.v", **named, **SHARED),
        "fit": specstop.fit(run, "en.0.s.a.v", at=30, **SHARED),
        "fit_matrix": specstop.fit_matrix(
            with_spectrum(SPECTRA[30]), 0.1, p_threshold=0.1, min_tail=10
        ),
        "calibrate_c": specstop.calibrate_c(**cells),
        "matrices": specstop.matrices(run, all=True, **SHARED),
        "survey": specstop.survey(run, ["*.v"], every=2, **SHARED),
        "report": specstop.report(run, f"{run}.html", matrix=None, survey=False, **named, **SHARED),
        "watch": specstop.watch(run, None, **pace, **SHARED),
        "backtest": specstop.backtest([run], None, patience=5, **named, **SHARED),
        "Monitor": {"update": monitor.update(30), "verdict": monitor.verdict}
        | {"latest": monitor.latest, "matrix": monitor.matrix},
    }


def invoke(line, run):
    return CliRunner().invoke(cli, line.format(run=run).split(), catch_exceptions=False)


def observe(run):
    results = calls(run)
    scan, peak = results["scan"], specstop.scan(run, rule="peak")
    seen = {"attributes": sorted(names(results)), "json": {}, "csv": {}}
    seen["status"] = {line: invoke(line, run).exit_code for line in COMMANDS + ENDINGS}
    for line in COMMANDS:
        document, _ = json.JSONDecoder().raw_decode(invoke(f"{line} --json", run).stdout)
        seen["json"][line] = sorted(names(document))
        seen["csv"][line] = invoke(f"{line} --csv", run).stdout.splitlines()[0]
    seen["flags"] = {
        name: sorted(flag for option in command.params for flag in option.opts if flag[0] == "-")
        for name, command in cli.commands.items()
    }
    seen["positional"] = {
        name: [
            parameter.name
            for parameter in inspect.signature(getattr(specstop, name)).parameters.values()
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        ]
        for name in results
    }
    seen["paper"] = [
        *(value for row in scan[::20] for value in (row.fit.alpha, row.fit.x_min, row.fit.R)),
        *(len(scan), scan.at(30).lambda_max, scan.peak.position, scan.peak.value),
        *(peak.verdict.position, peak.verdict.known_at, float(peak.verdict.should_stop)),
        *(results["fit"][0].fit.lognormal.R, results["fit_matrix"].alpha, results["calibrate_c"].C),
    ]
    return seen


def store(run):
    from specstop.live import lightning, transformers
    from tests.support import trainers

    specstop.scan(run, glob="epoch_?.safetensors", log=STORED / "log.jsonl")
    model = Planted()
    monitor = specstop.Monitor(model)
    for epoch in range(1, STORED_EPOCHS + 1):
        model.plant(epoch)
        monitor.update(epoch)
    (STORED / "monitor.json").write_text(json.dumps(monitor.state_dict()))
    trainers.hugging_face("out", transformers.SpecstopCallback(), num_train_epochs=STORED_EPOCHS)
    unneeded = shutil.ignore_patterns("training_args.bin")
    shutil.copytree("out/checkpoint-24", STORED / "checkpoint-24", ignore=unneeded)
    trainers.lightning("out", lightning.SpecstopCallback(), max_epochs=STORED_EPOCHS)
    shutil.copy("out/lightning_logs/version_0/checkpoints/epoch=11-step=24.ckpt", STORED)


if __name__ == "__main__":
    import contextlib

    STORED.mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        made = make_run(Path())
        (STORED / "seen.json").write_text(json.dumps(observe(made)))
        store(made)
