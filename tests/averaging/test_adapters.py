"""PEFT merges the mean adapter into the mean of the models that it merges from each."""

import json
from copy import deepcopy

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForSequenceClassification

import specstop

TARGETS = ["q_proj", "v_proj", "embed_tokens"]
PATTERNS = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}}


def adapters(folder, **options):
    config = LlamaConfig(
        vocab_size=20,
        hidden_size=16,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        attention_bias=True,
    )
    base, merged = LlamaForSequenceClassification(config), []
    for step in (1, 2, 3):
        lora = LoraConfig(**{"task_type": "SEQ_CLS", "r": 4, "target_modules": TARGETS} | options)
        model = get_peft_model(deepcopy(base), lora)
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            torch.nn.init.normal_(weight)
        model.save_pretrained(folder / f"checkpoint-{step}")
        merged.append(model.merge_and_unload().state_dict())
    return base, merged


@pytest.mark.parametrize(
    "options",
    [
        {},
        PATTERNS,
        PATTERNS | {"use_rslora": True},
        {"lora_bias": True, "target_modules": ["v_proj"]},
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_mean_of_the_updates(options, tmp_path):
    base, merged = adapters(tmp_path, **options)
    specstop.average(tmp_path, tmp_path / "mean", start=1, end=3)
    found = PeftModel.from_pretrained(base, tmp_path / "mean").merge_and_unload().state_dict()
    expected = {key: sum(state[key] for state in merged) / 3 for key in merged[0]}
    torch.testing.assert_close(dict(found), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_dora_is_refused_unless_it_is_one_checkpoint(tmp_path):
    adapters(tmp_path, use_dora=True, target_modules=["v_proj"])
    with pytest.raises(specstop.CheckpointError, match=r"checkpoint-3 .*DoRA"):
        specstop.average(tmp_path, tmp_path / "mean", start=1, end=3)
    specstop.average(tmp_path, tmp_path / "mean", start=3, end=3)
    found, last = (
        load_file(tmp_path / f / "adapter_model.safetensors") for f in ("mean", "checkpoint-3")
    )
    torch.testing.assert_close(found, last)


def test_mlx_adapters_and_factors_with_no_configuration(tmp_path):
    pairs = [(torch.randn(6, 2), torch.randn(2, 5)) for _ in range(2)]
    for step, (a, b) in enumerate(pairs, 1):
        save_file({"v.lora_a": a, "v.lora_b": b}, tmp_path / f"0000{step}00_adapters.safetensors")
    with pytest.raises(specstop.CheckpointError, match=r"no adapter_config\.json"):
        specstop.average(tmp_path, tmp_path / "mean", start=100, end=200)
    (tmp_path / "adapter_config.json").write_text('{"lora_parameters": {"rank": 2, "scale": 20}}')
    specstop.average(tmp_path, tmp_path / "mean", start=100, end=200)
    found = load_file(tmp_path / "mean/adapters.safetensors")
    own = json.loads((tmp_path / "mean/adapter_config.json").read_text())["lora_parameters"]
    update = own["scale"] * found["v.lora_a"] @ found["v.lora_b"]
    torch.testing.assert_close(update, sum(20 * a @ b for a, b in pairs) / 2)
    assert own["rank"] == 4
