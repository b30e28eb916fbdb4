"""The true V is what each model's own forward pass mixes, never a slice chosen here."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode

import specstop
from specstop.errors import MatrixError
from tests.support.planted import squared_singular_values

WIDTH, TOKENS = 32, 60
SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 99}
TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 16}
SEQ2SEQ = {
    "encoder_layers": 1,
    "decoder_layers": 1,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 8,
    "decoder_ffn_dim": 8,
    "decoder_start_token_id": 1,
}
LATENT = {
    **{"kv_lora_rank": 24, "q_lora_rank": 16, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4},
    **{"v_head_dim": 10, "num_key_value_heads": 4, "first_k_dense_replace": 0, "n_group": 1},
    **{
        "n_routed_experts": 2,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 8,
        "topk_group": 1,
    },
}
MODELS = {
    "bert": ("en", {"intermediate_size": 8}),
    "roberta": ("en", {"intermediate_size": 8}),
    "distilbert": ("en", {"hidden_dim": 8}),
    "modernbert": ("en", {"intermediate_size": 8, "cls_token_id": 1, "sep_token_id": 2}),
    "deberta": ("en", {"intermediate_size": 8}),
    "vit": ("en", {"intermediate_size": 8, "image_size": 16, "patch_size": 2}),
    "bart": ("en", SEQ2SEQ),
    "marian": ("en", SEQ2SEQ),
    "whisper": ("en", SEQ2SEQ | {"max_source_positions": TOKENS}),
    "t5": ("en", {"d_kv": 6, "d_ff": 8, "num_decoder_layers": 1}),
    "gpt2": ("de", {}),
    "gpt_neox": ("de", {"intermediate_size": 8}),
    "bloom": ("de", {}),
    "falcon": ("de", {"multi_query": True}),
    "falcon:mha": ("de", {"multi_query": False}),
    "falcon:new": ("de", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "llama": ("de", GROUPED),
    "mistral": ("de", GROUPED),
    "qwen2": ("de", GROUPED),
    "qwen3": ("de", GROUPED | {"head_dim": 16}),
    "phi3": ("de", GROUPED),
    "mpt": ("de", {}),
    "gpt_bigcode": ("de", {"multi_query": True}),
    "gpt_bigcode:mha": ("de", {"multi_query": False}),
    "codegen": ("de", {"rotary_dim": 4}),
    "persimmon": ("de", {"intermediate_size": 8}),
    "deepseek_v3": ("de", LATENT),
}


class Mixing(TorchFunctionMode):
    """Notes the values that the first attention mixes."""

    values = None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if self.values is None and function.__name__ in ("matmul", "bmm", "__matmul__"):
            weights = args[0]
            square = weights.shape[-1] == weights.shape[-2] >= TOKENS
            if square and torch.allclose(weights.sum(-1), weights.new_ones(()), atol=1e-4):
                self.values = args[1].reshape(-1, *args[1].shape[-2:])
        return function(*args, **kwargs or {})


def build(name):
    kind = name.split(":")[0]
    config = transformers.AutoConfig.for_model(kind, **SIZES, **TOKEN_IDS, **MODELS[name][1])
    auto = transformers.AutoModelForCausalLM if MODELS[name][0] == "de" else transformers.AutoModel
    torch.manual_seed(0)
    model = auto.from_config(config, attn_implementation="eager").eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.2)
    return model


def true_v(model):
    """Regress the mixed values on the input of the projection that made them."""
    inputs = []

    def note(module, args):
        if mixing.values is None and args and args[0].shape[-2] >= TOKENS:
            inputs.append(args[0].reshape(-1, args[0].shape[-1]))

    for module in model.modules():
        if isinstance(module, nn.Linear | transformers.pytorch_utils.Conv1D):
            module.register_forward_pre_hook(note)
        elif "LayerNorm" in type(module).__name__:  # whose outputs span one dimension too few
            module.register_forward_hook(lambda _, args, out: out + torch.randn_like(out))
    given = {"vit": torch.randn(1, 3, 16, 16), "whisper": torch.randn(1, 80, 2 * TOKENS)}
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    with torch.no_grad(), Mixing() as mixing:
        encoder(given.get(model.config.model_type, torch.arange(3, 3 + TOKENS)[None]))
    heads = mixing.values.unique(dim=0)  # a shared head is repeated for each query head
    x, v = inputs[-1].double(), heads.transpose(0, 1).flatten(1).double()
    return np.linalg.lstsq(x - x.mean(0), v - v.mean(0), rcond=None)[0]


@pytest.mark.parametrize("name", MODELS)
def test_the_default_matrix_is_the_v_of_the_forward_pass(name, tmp_path):
    model = build(name)
    model.save_pretrained(tmp_path / "checkpoint-7")
    expected = pytest.approx(squared_singular_values(true_v(model)), abs=2e-3)

    result = specstop.fit(tmp_path)
    assert (result.matrix.name, result.matrix.assumed) == (f"{MODELS[name][0]}.0.s.a.v", None)
    assert result[0].eigenvalues == expected
    monitor = specstop.Monitor(model)
    monitor.update(1)
    assert (monitor.matrix.name, monitor.latest.eigenvalues) == (result.matrix.name, expected)

    kinds = ["en.0.s.a", "de.0.s.a", "de.0.a"] if model.config.is_encoder_decoder else None
    names = [f"{k}.{part}" for k in kinds or [result.matrix.name[:-2]] for part in "qkvo"]
    assert [matrix.name for matrix in specstop.matrices(tmp_path)] == names


@pytest.mark.parametrize("name", ["gpt_neox", "bloom", "falcon", "falcon:new", "deepseek_v3"])
def test_an_interleaved_tensor_without_a_config_needs_the_heads(name, tmp_path):
    model = build(name)
    torch.save(model.state_dict(), tmp_path / "epoch_1.pt")
    with pytest.raises(MatrixError, match="heads=N"):
        specstop.fit(tmp_path)
    expected = pytest.approx(squared_singular_values(true_v(model)), abs=2e-3)
    assert specstop.fit(tmp_path, heads=4)[0].eigenvalues == expected
    with pytest.raises(MatrixError, match="does not fit"):
        specstop.fit(tmp_path, heads=7)
    model.config.to_json_file(tmp_path / "elsewhere.json")
    assert specstop.fit(tmp_path, config=tmp_path / "elsewhere.json")[0].eigenvalues == expected


def test_each_part_of_multihead_attention_and_its_raw_key(tmp_path):
    model = nn.Transformer(WIDTH, 4, 1, 1, 8, batch_first=True)
    torch.save(model.state_dict(), tmp_path / "epoch_1.pt")
    key = "decoder.layers.0.multihead_attn.in_proj_weight"
    fused, identity = model.state_dict()[key], torch.eye(WIDTH)
    q, k, v = nn.functional._in_projection_packed(identity, identity, identity, fused)
    for requests, weight in (
        (["de.0.a.q", f"{key}:q"], q),
        (["DE.0.A.K", f"{key}:k"], k),
        (["de.0.a.v", key], v),
        ([f"{key}:all"], fused),
    ):
        for request in requests:
            found = specstop.fit(tmp_path, request)[0].eigenvalues
            assert found == pytest.approx(squared_singular_values(weight), abs=1e-9)
    assert specstop.fit(tmp_path, key).matrix.slice == "rows 64:96"


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("encoder.layers.2.enc_self_attn.W_V.weight", "en.2.s.a.v"),
        ("decoder.layers.0.dec_enc_attn.W_V.weight", "de.0.a.v"),
        ("layers.3.attention.wv.weight", "de.3.s.a.v"),
        ("transformer.layers.1.0.fn.to_v.weight", "en.1.s.a.v"),
        ("enc_blocks.4.mha.value.weight", "en.4.s.a.v"),
        ("decoder.layers.1.src_attn.linears.2.weight", "de.1.a.v"),
        ("module._orig_mod.encoder.layer_stack.0.slf_attn.w_vs.weight", "en.0.s.a.v"),
        ("encoder.layers.0.multihead_attn.v_proj.weight", "en.0.s.a.v"),
        ("decoder.bert.encoder.layer.5.crossattention.self.value.weight", "de.5.a.v"),
        ("params/encoder/layers_7/attention/value/kernel", "en.7.s.a.v"),
        ("blocks.0.feed_forward.value.weight", None),
        ("encoder.layer.0.output.dense.weight", None),
    ],
)
def test_conventional_names_resolve_by_their_parts(key, name, tmp_path):
    torch.save({key: torch.eye(4)}, tmp_path / "weights.pt")
    assert [matrix.name for matrix in specstop.matrices(tmp_path)] == [name or key]


def test_two_towers_are_never_chosen_between(tmp_path):
    sizes = SIZES | {"intermediate_size": 8}
    config = transformers.CLIPConfig(text_config=sizes, vision_config=sizes)
    model = transformers.CLIPModel(config)
    model.save_pretrained(tmp_path / "run")
    key = "vision_model.encoder.layers.0.self_attn.v_proj.weight"
    for run in (tmp_path / "run", tmp_path / "log.jsonl"):
        found = specstop.scan(run, key, log=tmp_path / "log.jsonl")[0].eigenvalues
        assert found == pytest.approx(squared_singular_values(model.state_dict()[key]), abs=1e-9)
        with pytest.raises(MatrixError, match="ambiguous"):
            specstop.scan(run, "en.0.s.a.v", log=tmp_path / "log.jsonl")
