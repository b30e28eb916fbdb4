"""Whether our V of an adapted model is that of PEFT's `merge_and_unload`."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import specstop
from experiments.sweep.models import Outcome, agree, spectrum

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
WISHES = {
    "target_modules": ["q_proj", "v_proj"],
    "feedforward_modules": [],
    "total_step": 10,
    "num_virtual_tokens": 4,
    "task_type": "CAUSAL_LM",
    "encoder_hidden_size": 16,
    "n_frequency": 100,
    "vector_length": 16,
    "block_size": 16,
    "group_size": 16,
    "adapter_len": 2,
    "adapter_layers": 1,
}
KINDS = [kind.value for kind in peft.PeftType]


def adapted(kind: str, base: Path) -> Any:
    config = transformers.LlamaConfig(vocab_size=32, use_cache=False, **SIZES)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(base)
    settings = peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(kind)]
    offered = {field.name for field in dataclasses.fields(settings)}
    wishes = {name: value for name, value in WISHES.items() if name in offered}
    if kind == "ADAPTION_PROMPT":
        del wishes["target_modules"]
    model = peft.get_peft_model(
        transformers.LlamaForCausalLM.from_pretrained(base), settings(**wishes)
    )
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    return model.eval()


def check(kind: str) -> list[Outcome]:
    """Live, as a saved adapter, and as a full state dict."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        try:
            model = adapted(kind, folder / "base")
            model.save_pretrained(folder / "adapter")
            torch.save(model.state_dict(), folder / "full.pt")
        except Exception as error:
            return [Outcome(kind, "unbuilt", detail=repr(error)[:200])]

        def live() -> Any:
            monitor = specstop.Monitor(model, "de.0.s.a.v")
            monitor.update(1)
            return monitor.latest

        ways = {
            "live": live,
            "adapter": lambda: specstop.scan(folder / "adapter", "de.0.s.a.v")[0],
            "state dict": lambda: specstop.scan(folder / "full.pt", "de.0.s.a.v")[0],
        }
        found = {}
        for way, read in ways.items():
            try:
                found[way] = read().eigenvalues
            except specstop.SpecstopError:
                found[way] = None
        try:
            plain = model.merge_and_unload()
        except Exception:  # a prompt leaves the weights alone, and some adapters cannot merge
            plain = model.get_base_model()
        v = plain.model.layers[0].self_attn
        v = getattr(v, "model", v).v_proj
        truth = spectrum(v.weight) if type(v) is torch.nn.Linear else None
        return [
            Outcome(
                kind,
                "refused"
                if ours is None
                else "right"
                if truth is not None and agree(ours, truth)
                else "wrong",
                detail=way,
            )
            for way, ours in found.items()
        ]
