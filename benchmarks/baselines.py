"""What specstop is timed against: python -m benchmarks.baselines NAME [FOLDER]

Each prints JSON: the largest eigenvalue of each matrix, and α where it fits one.
"""

import contextlib
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

KEY = "encoder.layers.0.self_attn.v_proj.weight"
REPLICATES = 20


def bare(folder: Path) -> dict[str, Any]:
    """Gram matrices and solves, on all cores. `seconds` leaves out start-up and loading."""
    from concurrent.futures import ThreadPoolExecutor

    from threadpoolctl import threadpool_limits

    from specstop.execution.resources import keep_heap_warm, usable_cores

    def solve(stack: np.ndarray) -> np.ndarray:
        return np.linalg.eigvalsh(np.stack([w.T @ w for w in stack]))[:, -1]

    matrices = np.load(folder / "matrices.npy").astype(np.float64)
    size = 500 // matrices.shape[1] + 1  # a stack of this many releases the GIL
    stacks = [matrices[i : i + size] for i in range(0, len(matrices), size)]
    keep_heap_warm()
    started = time.perf_counter()
    with (
        threadpool_limits(max(1, usable_cores() // len(stacks))),
        ThreadPoolExecutor(usable_cores()) as pool,
    ):
        largest = np.concatenate(list(pool.map(solve, stacks)))
    return {"seconds": time.perf_counter() - started, "lambda_max": largest.tolist()}


def _loaded(folder: Path) -> Iterator[Any]:
    import torch

    for epoch in range(1, len(list((folder / "pt").iterdir())) + 1):
        yield torch.load(folder / "pt" / f"epoch_{epoch}.pt")["model"][KEY]


def weightwatcher(folder: Path) -> dict[str, Any]:
    import torch
    from weightwatcher import WeightWatcher

    layer, rows = torch.nn.Linear(400, 400), []
    for weight in _loaded(folder):
        layer.weight.data = weight
        rows.append(WeightWatcher(torch.nn.Sequential(layer)).analyze(plot=False).iloc[0])
    return {name: [float(row[name]) for row in rows] for name in ("lambda_max", "alpha")}


def powerlaw(folder: Path) -> dict[str, Any]:
    from powerlaw import Fit

    found: dict[str, Any] = {"lambda_max": [], "alpha": []}
    for weight in _loaded(folder):
        values = np.linalg.svd(weight.double().numpy(), compute_uv=False) ** 2
        fit = Fit(values, parameter_ranges={"alpha": [1, None]}, verbose=0)
        fit.distribution_compare("power_law", "exponential")
        found["lambda_max"].append(values[0])
        found["alpha"].append(float(fit.power_law.alpha))
    return found


def powerlaw_bootstrap(folder: Path) -> dict[str, Any]:
    """Both bootstraps, with x_min searched in each replicate. `seconds` is for one replicate."""
    from powerlaw import Fit

    def fit(sample: np.ndarray) -> Any:
        return Fit(sample, parameter_ranges={"alpha": [1, None]}, verbose=0).power_law

    values = np.linalg.svd(np.load(folder / "matrices.npy")[0].astype(float), compute_uv=False) ** 2
    law, rng, started = fit(values), np.random.default_rng(0), time.perf_counter()
    alphas = []
    for _ in range(REPLICATES):
        alphas.append(float(fit(rng.choice(values, len(values))).alpha))
        drawn = rng.choice(values, len(values))
        drawn[drawn >= law.xmin] = law.xmin * (
            1 + rng.pareto(law.alpha - 1, (drawn >= law.xmin).sum())
        )
        _ = fit(drawn).D
    return {"seconds": (time.perf_counter() - started) / REPLICATES, "alpha": alphas}


def weightwatcher_layers(folder: Path) -> dict[str, Any]:
    from transformers import AutoModel
    from weightwatcher import WeightWatcher

    model = AutoModel.from_pretrained(folder)
    details = WeightWatcher(model).analyze(randomize=True, plot=False).set_index("longname")
    shared = [
        "lambda_max",
        "stable_rank",
        "log_norm",
        "log_spectral_norm",
        "alpha",
        "alpha_weighted",
        "max_rand_eval",
    ]
    return details[shared].astype(float).to_dict("index")


def weightwatcher_diff(folder: Path) -> dict[str, Any]:
    """α of both models, and the norm of each update."""
    from transformers import AutoModel
    from weightwatcher import WeightWatcher

    base, tuned = (AutoModel.from_pretrained(folder / name) for name in ("base", "tuned"))
    for model in (base, tuned):
        WeightWatcher(model).analyze(plot=False)
    distances = WeightWatcher().distances(base, tuned, method="raw")[-1].dropna(subset="delta_W")
    return dict(zip(distances.longname, distances.delta_W.astype(float), strict=True))


def _models(folder: Path) -> list[Path]:
    return sorted((folder / "run").glob("checkpoint-*/model.safetensors"))


def read_and_write(folder: Path) -> dict[str, Any]:
    """The least that a mean needs: every input read, and one of them written."""
    buffer = bytearray(2**20)
    (folder / "copy").mkdir()
    with (folder / "copy/model.safetensors").open("wb") as out:
        for index, path in enumerate(_models(folder)):
            with path.open("rb", buffering=0) as file:
                while size := file.readinto(buffer):
                    out.write(memoryview(buffer)[: size * (index == 0)])
    return {}


def torch_loop(folder: Path) -> dict[str, Any]:
    """As people write it, summing in float32."""
    from safetensors.torch import load_file, save_file

    total: dict[str, Any] = {}
    for path in (paths := _models(folder)):
        state = load_file(path)
        for key, tensor in state.items():
            total[key] = total[key].add_(tensor) if key in total else tensor.float().clone()
    mean = {key: (tensor / len(paths)).to(state[key].dtype) for key, tensor in total.items()}
    (folder / "loop").mkdir()
    save_file(mean, folder / "loop/model.safetensors")
    return {}


def mergekit(folder: Path) -> dict[str, Any]:
    from mergekit.config import MergeConfiguration
    from mergekit.merge import MergeOptions, run_merge

    models = [{"model": str(path.parent), "parameters": {"weight": 1}} for path in _models(folder)]
    config = MergeConfiguration.model_validate({"merge_method": "linear", "models": models})
    run_merge(config, str(folder / "mergekit"), MergeOptions(copy_tokenizer=False, quiet=True))
    return {}


def gaps(folder: Path) -> dict[str, Any]:
    """How far each other mean is from specstop's, over the size of the weights."""
    from safetensors.torch import load_file

    ours, found = load_file(folder / "ours/model.safetensors"), {}
    for name in ("loop", "mergekit"):
        files = (folder / name).glob("*.safetensors")
        theirs = {key: tensor for file in files for key, tensor in load_file(file).items()}
        found[name] = max(
            float((tensor.float() - theirs[key].float()).norm() / tensor.float().norm())
            for key, tensor in ours.items()
        )
    return found


def draw_and_sort() -> dict[str, Any]:
    rng, started = np.random.default_rng(0), time.perf_counter()
    for alpha in (1.5, 2, 2.5, 3):
        for n in (100, 200, 300):
            np.sort((1 - rng.random((10_000, n))) ** (-1 / (alpha - 1)))
    return {"seconds": time.perf_counter() - started}


if __name__ == "__main__":
    baselines: dict[str, Any] = {
        f.__name__: f
        for f in (
            bare,
            weightwatcher,
            weightwatcher_layers,
            powerlaw,
            powerlaw_bootstrap,
            draw_and_sort,
            weightwatcher_diff,
            read_and_write,
            torch_loop,
            mergekit,
            gaps,
        )
    }
    with contextlib.redirect_stdout(sys.stderr):
        result = baselines[sys.argv[1]](*map(Path, sys.argv[2:]))
    print(json.dumps(result))
