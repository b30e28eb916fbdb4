"""Spectra and runs whose answers are known."""

import numpy as np
from safetensors.numpy import save_file

from specstop.dynamics.trajectory import Point, Trajectory
from specstop.settings import Settings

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


def trajectory(spectra, settings=None):
    points = (Point.fitted(t, t, values, settings or Settings()) for t, values in spectra.items())
    return Trajectory("epoch", tuple(points))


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
