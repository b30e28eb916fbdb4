"""Spectra and runs whose answers are known."""

import json
from dataclasses import replace

import numpy as np
from safetensors.numpy import save_file

from specstop.naming.targets import Target
from specstop.options import Settings
from specstop.rules.replay import Replay
from specstop.run.clock import Counters
from specstop.run.ledger import Ledger
from specstop.run.reading import Reading
from specstop.run.record import TrainingRecord
from specstop.run.run import Run

V = "encoder.layers.0.self_attn.v_proj.weight"
PAPER_EPOCHS = [*range(1, 56), *range(100, 106), *range(150, 156), *range(200, 206)]


def pareto(alpha, size, rng):
    return np.sort(rng.pareto(alpha - 1, size) + 1)


def spectrum(alpha, x_min, size=400):
    """Three eighths at the Pareto quantiles, and the rest uniform below x_min."""
    n = size * 3 // 8
    tail = x_min * (1 - (np.arange(n) + 0.5) / n) ** (-1 / (alpha - 1))
    return np.concatenate([x_min * (np.arange(size - n) + 0.5) / (size - n), tail])


def paper_run(epochs=PAPER_EPOCHS, size=400, pace=1):
    """Spectra by epoch that move as the paper describes, `pace` times as fast."""
    knots = np.array([1, 25, 105, 205]) / pace
    return {
        epoch: spectrum(
            np.interp(epoch, knots, [10, 2.45, 2.45, 3.1]),
            np.interp(epoch, knots, [0.5, 0.1, 0.1, 0.25]),
            size,
        )
        for epoch in epochs
    }


def run_of(spectra, record=None, **settings):
    """Of spectra by epoch, with the rows of a training record: step, passes, loss and rate."""
    ledger = Ledger(Settings(**settings))
    for epoch, values in spectra.items():
        ledger.append(Reading("", Counters(epoch), Target(V), eigenvalues=values))
    return Run(
        clock=ledger.clock,
        saves=tuple(ledger.saves),
        record=TrainingRecord() if record is None else TrainingRecord(record),
        spectra={Target(V): tuple(ledger.spectra)} if spectra else {},
    )


def replay(spectra, record=None, metric=None, shuffled=False, **settings):
    run = run_of(spectra, record, **settings)
    run = replace(run, metric=metric, record=replace(run.record, shuffled=shuffled))
    return Replay(Settings(**settings), Target(V)).catch_up(run)


def settling(time_constant=6, length=90, size=128):
    """A tail that grows heavier than the paper's and levels off, with no rise in x_min."""
    return {
        t: spectrum(1.7 + 4 * np.exp(-t / time_constant), 0.1, size) for t in range(1, length + 1)
    }


def losses(passes=8, per_pass=20, drop=0.0, since=1, noise=0.0, seed=0, fall=1.0):
    """A smooth loss whose log drops by `drop` at each pass from `since` on; 10 steps a row."""
    t = np.arange(1, passes * per_pass + 1) / per_pass
    stairs = np.exp(-drop * np.clip(np.ceil(t - 1e-9) - since, 0, None))
    loss = (
        (1 + fall / (t + 0.5))
        * stairs
        * np.exp(noise * np.random.default_rng(seed).normal(size=len(t)))
    )
    return np.column_stack([np.round(t * per_pass * 10), t, loss, np.full_like(t, 1e-3)])


def write_state(folder, rows, evaluations=(), **more):
    """A trainer_state.json with these rows of a record, and (step, epoch, eval_loss) triples."""
    log = [
        dict(zip(("step", "epoch", "loss", "learning_rate"), row, strict=True))
        for row in rows.tolist()
    ]
    log += [dict(zip(("step", "epoch", "eval_loss"), row, strict=True)) for row in evaluations]
    folder.mkdir(parents=True, exist_ok=True)
    state = {"log_history": sorted(log, key=lambda entry: entry["step"])} | more
    (folder / "trainer_state.json").write_text(json.dumps(state))
    return folder


def rotation(size, seed=0):
    return np.linalg.qr(np.random.default_rng(seed).normal(size=(size, size)))[0]


def with_spectrum(values):
    return np.ascontiguousarray(rotation(len(values)) * np.sqrt(values))


def squared_singular_values(weight):
    return np.sort(np.linalg.svd(np.asarray(weight, dtype=np.float64), compute_uv=False) ** 2)


def write_checkpoint(folder, epoch, values):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"epoch_{epoch}.safetensors"
    save_file({V: with_spectrum(values)}, path)
    return path


def write_run(folder, spectra):
    for epoch, values in spectra.items():
        write_checkpoint(folder, epoch, values)
    return folder
