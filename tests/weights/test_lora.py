import peft
import pytest
import torch
import transformers

import specstop
from specstop.errors import MatrixError
from tests.support.planted import squared_singular_values

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 20}
PATTERNS = {"rank_pattern": {"v_proj": 6}, "alpha_pattern": {r"0\.self_attn\.v_proj": 3}}


def adapted(tmp_path, kind="llama", **options):
    config = transformers.AutoConfig.for_model(kind, intermediate_size=8, **SIZES)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    if kind == "gpt2":  # as published: without the prefix of the model with a head
        base.transformer.save_pretrained(tmp_path / "base")
    modules = ["c_attn", "c_proj"] if kind == "gpt2" else ["q_proj", "v_proj"]
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=4, lora_alpha=16, target_modules=modules, **options)
    )
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(tmp_path / "run/checkpoint-5")
    return model


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("llama", {"use_rslora": True}),
        ("llama", PATTERNS),
        ("gpt2", {"fan_in_fan_out": True}),
    ],
)
def test_the_merge_is_pefts_own(kind, options, tmp_path):
    model = adapted(tmp_path, kind, **options)
    monitor = specstop.Monitor(model)
    monitor.update(1)
    merged = model.merge_and_unload()
    if kind == "gpt2":
        attention = merged.transformer.h[0].attn
        v, o = attention.c_attn.weight[:, 64:], attention.c_proj.weight
    else:
        attention = merged.model.layers[0].self_attn
        v, o = attention.v_proj.weight, attention.o_proj.weight
    for name, weight in (("de.0.s.a.o", o), ("de.0.s.a.v", v)):
        expected = pytest.approx(squared_singular_values(weight.detach()), abs=1e-5)
        result = specstop.scan(tmp_path / "run", name)
        assert result[0].eigenvalues == expected
    assert monitor.latest.eigenvalues == expected
    assert "from scratch" in result.warnings[0]


def test_an_adapter_needs_its_base(tmp_path):
    adapted(tmp_path)
    before = specstop.fit(tmp_path / "run")[0].lambda_max
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(MatrixError, match="--base DIR"):
        specstop.fit(tmp_path / "run")
    assert specstop.fit(tmp_path / "run", base=tmp_path / "moved")[0].lambda_max == before


@pytest.mark.parametrize("options", [{"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_a_variant_that_is_not_a_plain_sum_is_refused(options, tmp_path):
    adapted(tmp_path, **options)
    with pytest.raises(MatrixError, match=r"cannot merge: (DoRA|init_lora_weights=pissa)"):
        specstop.fit(tmp_path / "run")


def test_the_frozen_base_in_a_full_state_dict_is_never_taken_alone(tmp_path):
    torch.save(adapted(tmp_path).state_dict(), tmp_path / "full.pt")
    with pytest.raises(MatrixError, match="scale"):
        specstop.fit(tmp_path / "full.pt")
    whole = specstop.fit(
        tmp_path / "full.pt", config=tmp_path / "run/checkpoint-5/adapter_config.json"
    )
    assert whole[0].eigenvalues == pytest.approx(specstop.fit(tmp_path / "run")[0].eigenvalues)
