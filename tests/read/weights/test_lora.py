import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import specstop
from experiments.sweep.tiny import build
from specstop.errors import MatrixError
from tests.support.planted import losses, squared_singular_values, write_state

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
    with pytest.raises(MatrixError, match="base=MODEL"):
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


def tuned(base, folder, **options):
    """A LoRA model whose base and adapter are saved, and what specstop reads of those."""
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, init_lora_weights=False, **options))
    model.save_pretrained(folder / "adapter")
    return model, lambda name=None: specstop.scan(folder / "adapter", name, base=folder / "base")


def same(result, weight):
    return result.eigenvalues == pytest.approx(squared_singular_values(weight.detach()), abs=1e-4)


def test_a_live_adapter_that_was_merged_is_added_once(tmp_path):
    model = adapted(tmp_path)
    model.merge_adapter()
    monitor = specstop.Monitor(model)
    monitor.update(1)
    assert same(monitor.latest, model.merge_and_unload().model.layers[0].self_attn.v_proj.weight)


def test_gpt_2_with_a_head_among_the_targets(tmp_path):
    base = transformers.GPT2LMHeadModel(transformers.GPT2Config(tie_word_embeddings=False, **SIZES))
    base.save_pretrained(tmp_path / "base")
    model, read = tuned(base, tmp_path, target_modules=["c_proj", "lm_head"])
    assert same(read()[0], model.merge_and_unload().transformer.h[0].attn.c_proj.weight)


@pytest.mark.parametrize("kind", ["vit", "llava", "mixtral"])
def test_bases_that_are_saved_under_other_names(kind, tmp_path):
    base = build(kind)
    base.save_pretrained(tmp_path / "base")
    model, read = tuned(
        base, tmp_path, target_modules="all-linear" if kind == "mixtral" else ["v_proj"]
    )
    key = (
        specstop.Monitor(model)
        .matrix.key.removeprefix("base_model.model.")
        .replace(".base_layer", "")
    )
    assert same(read()[0], model.merge_and_unload().get_parameter(key))


def test_torchs_own_attention(tmp_path):
    base = torch.nn.TransformerEncoderLayer(32, 4, 8)
    (tmp_path / "base").mkdir()
    torch.save(base.state_dict(), tmp_path / "base/model.pt")
    model, read = tuned(base, tmp_path, target_modules=["self_attn"])
    monitor = specstop.Monitor(model)
    monitor.update(1)
    v = model.merge_and_unload().self_attn.in_proj_weight[64:]
    assert same(read()[0], v) and same(monitor.latest, v)


def test_without_its_base_the_loss_still_names_a_checkpoint(tmp_path):
    adapted(tmp_path)
    (tmp_path / "base").rename(tmp_path / "moved")
    run = write_state(tmp_path / "run", losses(drop=0.3))
    shutil.copytree(run / "checkpoint-5", run / "checkpoint-400")
    result = specstop.scan(run)
    assert (result.verdict.reason_code, result.verdict.path) == ("memorising", "checkpoint-400")
    assert "weights are left out" in result.warnings[0]
    with pytest.raises(specstop.OptionError, match="no model in the local Hugging Face cache"):
        specstop.scan(run, base="nobody/nothing")


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """An adapter whose base is the Hub's org/tiny, and that base's folder in the cache."""
    adapted(tmp_path)
    repo = tmp_path / "cache/models--org--tiny"
    (repo / "refs").mkdir(parents=True)
    (repo / "refs/main").write_text("abc")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    config = tmp_path / "run/checkpoint-5/adapter_config.json"
    config.write_text(config.read_text().replace(str(tmp_path / "base"), "org/tiny"))
    return tmp_path / "run", shutil.move(tmp_path / "base", repo / "snapshots/abc")


def test_a_base_is_found_in_the_hubs_cache(cached):
    run, base = cached
    expected = specstop.fit(run, base=base)[0].lambda_max
    for name in (None, "org/tiny", "/elsewhere/hub/models--org--tiny/snapshots/abc"):
        assert specstop.fit(run, base=name)[0].lambda_max == expected


def test_a_quantised_base_leaves_it_to_the_loss(cached):
    run, base = cached
    weights = load_file(base / "model.safetensors")
    save_file({k: w.to(torch.uint8) for k, w in weights.items()}, base / "model.safetensors")
    result = specstop.scan(write_state(run, losses(drop=0.3)))
    assert result.verdict.reason_code == "memorising" and "is quantised" in result.warnings[0]


def test_the_tables_of_a_base_and_its_adapter_join_and_mark_what_is_frozen(cached, command):
    run, base = cached
    ours, theirs = (specstop.fit(path, all=True).to_pandas() for path in (run, base))
    joined = ours.merge(theirs, on=["key", "matrix"])
    assert len(joined) == len(ours) == len(theirs) and joined.frozen_x.sum() == len(joined) - 2
    assert list(joined.lambda_max_x == joined.lambda_max_y) == list(joined.frozen_x)
    printed = command("fit", run, "--all")
    assert "de.0.s.a.k (frozen)" in printed.stdout and "Pick" not in printed.stderr


def test_an_adapter_of_mlx_lm(tmp_path):
    module, w, a, b = (
        "model.layers.0.self_attn.v_proj",
        *map(torch.randn, [(24, 32), (32, 4), (4, 24)]),
    )
    (tmp_path / "base").mkdir(), (tmp_path / "run").mkdir()
    save_file({f"{module}.weight": w}, tmp_path / "base/model.safetensors")
    (tmp_path / "base/config.json").write_text("{}")
    factors = {f"{module}.lora_a": a, f"{module}.lora_b": b}
    save_file(factors, tmp_path / "run/0000100_adapters.safetensors")
    config = '{"model": "base", "lora_parameters": {"rank": 4, "scale": 20.0}}'
    (tmp_path / "run/adapter_config.json").write_text(config)
    (row,) = specstop.fit(tmp_path / "run")
    assert row.step == 100 and same(row, w.double() + 20 * b.double().T @ a.double().T)
