"""diff accounts for every tensor, against the base that it was given."""

import json
from copy import deepcopy
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM, MixtralConfig, MixtralForCausalLM

import specstop
from tests.support.models import trained

SIZES = {"vocab_size": 20, "hidden_size": 64, "intermediate_size": 24, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_experts_and_vectors_count(tmp_path):
    base = {
        "fc.weight": torch.randn(8, 8),
        "experts.up": torch.randn(3, 8, 4),
        "fc.bias": torch.ones(8),
    }
    save_file(base, tmp_path / "a.safetensors")
    save_file(base | {key: 1.25 * base[key] for key in list(base)[1:]}, tmp_path / "b.safetensors")
    result = specstop.diff(tmp_path / "a.safetensors", tmp_path / "b.safetensors")
    found = {each.key: each.change for each in (*result.changed, *result.vectors)}
    assert found == pytest.approx({"experts.up": 0.25, "fc.bias": 0.25})


def test_an_adapter_on_the_parameters_of_experts(tmp_path):
    base = MixtralForCausalLM(MixtralConfig(**SIZES, num_local_experts=3))
    base.save_pretrained(tmp_path / "base")
    names = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = LoraConfig(r=2, target_modules=[], target_parameters=names)
    model = trained(partial(get_peft_model, deepcopy(base), config), 1)
    model.save_pretrained(tmp_path / "adapter")
    before, after = (
        torch.cat([p.flatten() for p in each.model.layers[0].mlp.experts.parameters()]).detach()
        for each in (base, model.merge_and_unload())
    )
    (row,) = specstop.diff(tmp_path / "base", tmp_path / "adapter").changed
    assert row.change == pytest.approx(float((after - before).norm() / before.norm()), 1e-4)


@pytest.mark.parametrize("merged", [False, True])
def test_a_state_dict_with_its_own_base_and_factors(merged, tmp_path):
    base = LlamaForCausalLM(LlamaConfig(**SIZES))
    base.save_pretrained(tmp_path / "base")
    config = LoraConfig(r=2, lora_alpha=2, target_modules=["v_proj"])
    model = trained(partial(get_peft_model, deepcopy(base), config), 1)
    model.lm_head.weight.data *= 1.5
    if merged:
        model.merge_adapter()
    (full := tmp_path / "full").mkdir()
    torch.save(model.state_dict(), full / "model.pt")
    (full / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2})
    )
    before, after = base.state_dict(), model.merge_and_unload().state_dict()
    changes = {key: float((after[key] - t).norm() / t.norm()) for key, t in before.items()}
    found = {row.key: row.change for row in specstop.diff(tmp_path / "base", full).changed}
    assert found == pytest.approx({key: size for key, size in changes.items() if size}, 1e-4)
    if merged:
        with pytest.raises(specstop.MatrixError, match="base="):
            specstop.fit(full)
    else:
        assert any("merge_adapter" in warning for warning in specstop.fit(full).warnings)
