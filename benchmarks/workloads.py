"""Write the runs that the benchmark reads: python -m benchmarks.workloads NAME FOLDER

Each folder also gets matrices.npy, the matrices that specstop is to solve, for the bare baseline.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

KEY = "encoder.layers.0.self_attn.v_proj.weight"
PUBLISHED = "google-bert/bert-base-uncased"
State = dict[str, torch.Tensor]


def heavy(width: int, rng: np.random.Generator) -> torch.Tensor:
    return torch.from_numpy(0.02 * rng.standard_t(3, (width, width)).astype(np.float32))


def translator() -> State:
    """The paper's T1, with separate projections: 3 + 3 layers, width 400, 9.6M parameters."""
    model = torch.nn.Transformer(400, 4, 3, 3, 800, batch_first=True)
    state = {}
    for key, tensor in model.state_dict().items():
        if "in_proj_" in key:
            for part, third in zip("qkv", tensor.chunk(3), strict=True):
                state[key.replace("in_proj_", f"{part}_proj.")] = third.clone()
        else:
            state[key] = tensor
    return state


def adam(state: State, epoch: int) -> dict[str, object]:
    """Its moments are tiny. They are never read, and at full size would take 24 GB."""
    moments = {
        index: {
            "step": torch.tensor(9.0 * epoch),
            "exp_avg": torch.ones(4),
            "exp_avg_sq": torch.ones(4),
        }
        for index in range(len(state))
    }
    return {"state": moments, "param_groups": [{"lr": 0.99**epoch, "params": list(moments)}]}


def write(folder: Path, state: State, keys: list[str], count: int, forms: list[str]) -> None:
    rng, solved = np.random.default_rng(0), []
    for epoch in range(1, count + 1):
        state |= {key: heavy(len(state[key]), rng) for key in keys}
        solved += [state[key].numpy() for key in keys]
        for form in forms:
            path = folder / form / f"epoch_{epoch}.{form}"
            path.parent.mkdir(parents=True, exist_ok=True)
            if form == "pt":  # with the epoch inside, so that no two pickles are the same
                torch.save({"model": state, "optimizer": adam(state, epoch), "epoch": epoch}, path)
            else:
                save_file(state, path)
    np.save(folder / "matrices.npy", np.stack(solved))


def link(source: Path, target: Path, count: int) -> None:
    """A longer run that repeats the files of a shorter one."""
    files = sorted(source.iterdir())
    target.mkdir()
    for i in range(count):
        (target / f"epoch_{i + 1}.safetensors").hardlink_to(files[i % len(files)])


def write_record(folder: Path, rows: int) -> None:
    """Ten checkpoints, and a log with a row for every step."""
    write(folder, {KEY: torch.empty(32, 32)}, [KEY], 10, ["safetensors"])
    noise, each = np.random.default_rng(0).random(rows).tolist(), rows // 10
    with (folder / "safetensors/metrics.csv").open("w") as file:
        file.write("epoch,step,train_loss,lr,val_loss\n")
        for step, value in enumerate(noise, 1):
            valid = "" if step % each else 1 + value
            file.write(f"{-(-step // each)},{step},{1 + value:.6f},0.0001,{valid}\n")


def write_llamas(folder: Path, dtype: torch.dtype, layers: int) -> None:
    """Eight checkpoints of about 1 GB, each a small step from the last."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_key_value_heads": 4}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, dtype=dtype, **sizes))
    model.config.architectures = [type(model).__name__]
    shapes = {key: weight.shape for key, weight in model.state_dict().items()}
    noise = 0.02 * torch.randn(max(shape.numel() for shape in shapes.values()))
    for step in range(1, 9):
        values = (noise + noise.roll(step) / 10).to(dtype)
        model.config.save_pretrained(saved := folder / f"run/checkpoint-{step}")
        state = {key: values[: s.numel()].reshape(s).clone() for key, s in shapes.items()}
        save_file(state, saved / "model.safetensors", {"format": "pt"})


def main(name: str, folder: Path) -> None:
    if name == "paper":
        write(folder, translator(), [KEY], 205, ["pt", "safetensors"])
        link(folder / "safetensors", folder / "tenfold", 2050)
    elif name == "wide":
        write(folder, {KEY: torch.empty(2048, 2048)}, [KEY], 12, ["safetensors"])
    elif name == "widest":
        write(folder, {KEY: torch.empty(4096, 4096)}, [KEY], 1, ["safetensors"])
    elif name == "bootstrap":
        write(folder, {KEY: torch.empty(400, 400)}, [KEY], 1, ["safetensors"])
    elif name == "layers":
        from transformers import AutoModel

        AutoModel.from_pretrained(PUBLISHED).save_pretrained(folder)
    elif name == "diff":
        from transformers import AutoModel

        model = AutoModel.from_pretrained(PUBLISHED)
        model.save_pretrained(folder / "base")
        for weight in model.parameters():
            weight.data += 0.001 * torch.randn_like(weight)
        model.save_pretrained(folder / "tuned")
    elif name == "average_bfloat16":
        write_llamas(folder, torch.bfloat16, 8)
    elif name == "average_float32":
        write_llamas(folder, torch.float32, 3)
    elif name == "record":
        for rows in (100_000, 1_000_000):
            write_record(folder / str(rows), rows)
    elif name == "survey":
        state = translator()
        keys = [key for key in state if key.endswith(tuple(f"{p}_proj.weight" for p in "qkv"))]
        write(folder, state, keys, 50, ["safetensors"])
    else:
        state = {"embeddings": torch.zeros(2**29), KEY: torch.empty(2048, 2048)}
        write(folder, state, [KEY], 2, ["pt", "safetensors"])


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
