"""A tiny model of any type, and inputs to try on it."""

import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

LARGEST = 40_000_000  # parameters
SIZES = {
    r"(\w+_)?(hidden_size|hidden_dim)|d_model|n_embd|embed_dim|dim|d_embed": 64,
    r"embedding_size|emb_dim": 64,
    r"\w*(intermediate_size\w*|ffn_dim|ffn_hidden_size|d_ff|d_inner|n_inner|dff)": 32,
    r"(num|n)_(query_)?(attention_)?heads?|\w+_attention_heads": 4,
    r"num_(key_value|kv)_heads": 4,
    r"head_dim|d_kv|d_head|kv_channels": 16,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts": 4,
    r"num_experts_per_tok(en)?|moe_topk|top_k_experts|moe_k": 2,
    r"n_group|topk_group": 1,
    r"(kv|q)_lora_rank": 24,
    r"rotary_dim": 8,
    r"vocab_size\w*": 512,
}
DEPTHS = r"num_hidden_layers|(num|n)_(encoder_|decoder_)?layers?|(en|de)coder_layers|depth"
DEEPEST = 8  # enough to reach the first attention of a hybrid


def _shrunk(config: Any) -> dict[str, Any]:
    """The settings that make a default config small."""
    settings, values = {}, config.to_dict()
    depth = next((v for k, v in values.items() if re.fullmatch(DEPTHS, k) and type(v) is int), 0)
    for name, value in values.items():
        if name in config.sub_configs and hasattr(inner := getattr(config, name), "to_dict"):
            settings[name] = {"model_type": inner.model_type} | _shrunk(inner)
        elif type(value) is int and re.fullmatch(DEPTHS, name):
            settings[name] = min(value, DEEPEST)
        elif type(value) is int and name.endswith(("token_id", "pad_index")):
            settings[name] = min(value, 3)
        elif type(value) is int:
            fitting = (size for pattern, size in SIZES.items() if re.fullmatch(pattern, name))
            settings[name] = next(fitting, value)
        elif name == "rope_parameters" and "mrope" in str(value) + config.model_type.replace(
            "_vl", "mrope"
        ):
            share = (value or {}).get("partial_rotary_factor", 1)
            settings[name] = (value or {}) | {
                "mrope_section": [2, 3, 3] if share == 1 else [int(8 * share) - 2, 1, 1]
            }
        elif name == "attn_layer_indices":
            settings[name] = [1]
        elif isinstance(value, list) and len(value) == depth > DEEPEST:
            settings[name] = value[:DEEPEST]
    if "qk_rope_head_dim" in values:
        settings.pop("head_dim", None)
    elif (
        values.get("num_key_value_heads") != values.get("num_attention_heads")
        and "num_key_value_heads" in settings
    ):
        settings["num_key_value_heads"] = 2
    return settings


def build(kind: str) -> Any:
    """With the head that users train it with. Raises if no small one can be made."""
    default = transformers.AutoConfig.for_model(kind)
    auto = transformers.AutoModel
    if kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        auto = transformers.AutoModelForImageTextToText
    elif kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not (
        default.is_encoder_decoder or kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    ):
        auto = transformers.AutoModelForCausalLM
    make = auto.from_config
    if kind not in modeling_auto.MODEL_MAPPING_NAMES and auto is transformers.AutoModel:
        module = import_module(type(default).__module__.replace("configuration_", "modeling_"))
        classes = (getattr(module, name) for name in vars(module) if "PreTrained" not in name)
        make = next(
            c for c in classes if getattr(c, "config_class", None) is type(default)
        )._from_config
    try:
        return _made(make, transformers.AutoConfig.for_model(kind, **_shrunk(default)))
    except Exception:
        return _made(make, default)


def _made(make: Any, config: Any) -> Any:
    with torch.device("meta"):
        if (size := sum(p.numel() for p in make(config).parameters())) > LARGEST:
            raise ValueError(f"{size} parameters")
    torch.manual_seed(0)
    model = make(config, attn_implementation="eager").float().eval()
    for parameter in model.parameters():
        if parameter.is_floating_point() and (parameter.ndim == 2 or not parameter.any()):
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def inputs(model: Any) -> Iterator[dict[str, torch.Tensor]]:
    config = getattr(model.config, "vision_config", None) or model.config
    size = getattr(config, "image_size", None) or 224
    image = torch.randn(
        1,
        getattr(config, "num_channels", 3),
        *((size, size) if isinstance(size, int) else size[-2:]),
    )
    tokens = torch.arange(4, 36)[None]
    mels = getattr(config, "num_mel_bins", None) or getattr(
        config, "feature_projection_input_dim", 80
    )
    patch = getattr(config, "patch_size", 14)
    patches = torch.randn(
        16,
        3
        * getattr(config, "temporal_patch_size", 1)
        * (patch if isinstance(patch, int) else 1) ** 2,
    )
    offered = [
        {"input_ids": tokens},
        {"input_ids": tokens, "decoder_input_ids": tokens},
        {"pixel_values": image},
        {"pixel_values": image[:, None].repeat(1, getattr(config, "num_frames", 2), 1, 1, 1)},
        {"input_ids": tokens, "pixel_values": image},
        *(
            {name: patches, "grid_thw": torch.tensor([[1, 4, 4]])}
            for name in ("hidden_states", "pixel_values")
        ),
        {"input_values": torch.randn(1, 8000)},
        {"input_values": torch.randn(1, getattr(config, "max_length", 64) or 64, mels)},
        {"input_features": torch.randn(1, mels, 3000)},
        {"input_features": torch.randn(1, 200, mels)},
    ]
    accepted = inspect.signature(model.forward).parameters
    return (given for given in offered if given.keys() <= accepted.keys())
