"""Small Transformers with separate Q, K, V and O projections."""

import re

import numpy as np
import torch
from torch import Tensor, nn

from experiments.config import Config

HEADS = 4
MAX_LENGTH = 64
PAD = 0
BERT = "sentence-transformers/all-MiniLM-L6-v2"
GPT = "distilbert/distilgpt2"
PYTHIA = "EleutherAI/pythia-14m"
LORA_RANK, LORA_ALPHA = 16, 32


class Dropout(nn.Module):
    """Dropout with NumPy's generator, which is much faster than torch's on a CPU."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.rng = np.random.default_rng(int(torch.randint(2**31, ())))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not self.rate:
            return x
        keep = self.rng.random(tuple(x.shape), dtype=np.float32) >= self.rate
        return x * torch.from_numpy(keep * np.float32(1 / (1 - self.rate)))


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.q_proj = nn.Linear(width, width)
        self.k_proj = nn.Linear(width, width)
        self.v_proj = nn.Linear(width, width)
        self.out_proj = nn.Linear(width, width)

    def forward(self, x: Tensor, source: Tensor, visible: Tensor) -> Tensor:
        q, k, v = (
            part.unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for part in (self.q_proj(x), self.k_proj(source), self.v_proj(source))
        )
        # On a CPU and at these lengths, this is several times faster than the fused kernel.
        scores = (q @ k.transpose(2, 3) * q.shape[-1] ** -0.5).masked_fill(~visible, -1e9)
        mixed = scores.softmax(-1) @ v
        return self.out_proj(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, config: Config, cross: bool) -> None:
        super().__init__()
        width = config.width
        self.self_attn = Attention(width)
        self.cross_attn = Attention(width) if cross else None
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2 + cross))
        self.dropout = Dropout(config.dropout)
        self.pre_norm = config.norm == "pre"

    def forward(self, x: Tensor, visible: Tensor, memory: tuple[Tensor, Tensor] | None) -> Tensor:
        blocks = [lambda h: self.self_attn(h, h, visible), self.mlp]
        if (cross := self.cross_attn) is not None and memory is not None:
            blocks.insert(1, lambda h: cross(h, *memory))
        for block, norm in zip(blocks, self.norms, strict=True):
            if self.pre_norm:
                x = x + self.dropout(block(norm(x)))
            else:
                x = norm(x + self.dropout(block(x)))
        return x


class Stack(nn.Module):
    def __init__(self, config: Config, vocabulary: int, causal: bool, cross: bool = False) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, config.width)
        self.positions = nn.Embedding(MAX_LENGTH, config.width)
        self.layers = nn.ModuleList(Layer(config, cross) for _ in range(config.depth))
        self.norm = nn.LayerNorm(config.width) if config.norm == "pre" else nn.Identity()
        self.dropout = Dropout(config.dropout)
        self.causal = causal

    def forward(self, ids: Tensor, memory: tuple[Tensor, Tensor] | None = None) -> Tensor:
        length = ids.shape[1]
        visible = ids.new_ones(length, length).tril().bool() if self.causal else not_padding(ids)
        x = self.dropout(self.tokens(ids) + self.positions.weight[:length])
        for layer in self.layers:
            x = layer(x, visible, memory)
        return self.norm(x)


def not_padding(ids: Tensor) -> Tensor:
    return (ids != PAD)[:, None, None, :]


class Translator(nn.Module):
    def __init__(self, config: Config, inputs: int, outputs: int) -> None:
        super().__init__()
        self.encoder = Stack(config, inputs, causal=False)
        self.decoder = Stack(config, outputs, causal=True, cross=True)
        self.head = nn.Linear(config.width, outputs)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        return self.head(self.decoder(target, (self.encoder(source), not_padding(source))))


class LanguageModel(nn.Module):
    def __init__(self, config: Config, inputs: int, outputs: int) -> None:
        super().__init__()
        # As in torch.nn, a stack without cross-attention is an encoder, causal or not.
        self.encoder = Stack(config, inputs, causal=True)
        self.head = nn.Linear(config.width, outputs)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.encoder(ids))


class Classifier(nn.Module):
    def __init__(self, config: Config, inputs: int, outputs: int) -> None:
        super().__init__()
        self.encoder = Stack(config, inputs, causal=False)
        self.head = nn.Linear(config.width, outputs)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.encoder(ids)[:, :1])


def pretrained(name: str, config: Config, lora_targets: list[str]) -> nn.Module:
    """A published model with its embeddings frozen, or with LoRA on its attention."""
    from peft import LoraConfig, inject_adapter_in_model
    from transformers import AutoModel

    model = AutoModel.from_pretrained(name, dtype=torch.float32)
    model.get_input_embeddings().requires_grad_(False)
    if config.init != "lora":
        return model
    lora = LoraConfig(
        r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules=lora_targets, fan_in_fan_out=name == GPT
    )
    return inject_adapter_in_model(lora, model)


class TunedBert(nn.Module):
    def __init__(self, config: Config, inputs: int, outputs: int) -> None:
        super().__init__()
        self.bert = pretrained(BERT, config, ["query", "value"])
        self.head = nn.Linear(config.width, outputs)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.bert(ids, attention_mask=ids != PAD).last_hidden_state[:, :1])


class TunedGpt(nn.Module):
    """Predicts among the tokenizer's first `outputs` tokens, which halves the work."""

    def __init__(self, config: Config, inputs: int, outputs: int) -> None:
        super().__init__()
        self.transformer = pretrained(GPT, config, ["c_attn"])
        self.outputs = outputs

    def forward(self, ids: Tensor) -> Tensor:
        hidden = self.transformer(ids, use_cache=False).last_hidden_state
        return hidden @ self.transformer.wte.weight[: self.outputs].T


class TunedPythia(nn.Module):
    """Predicts among the tokenizer's first `outputs` tokens, with the published output layer."""

    def __init__(self, config: Config, inputs: int, outputs: int) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.gpt_neox = pretrained(PYTHIA, config, ["query_key_value", "dense_h_to_4h"])
        head = AutoModelForCausalLM.from_pretrained(PYTHIA).get_output_embeddings()
        self.head = head.weight.detach()[:outputs].float()

    def forward(self, ids: Tensor) -> Tensor:
        return self.gpt_neox(ids, use_cache=False).last_hidden_state @ self.head.T


def build_model(config: Config, inputs: int, outputs: int) -> nn.Module:
    kinds = {
        "translate": Translator,
        "lm": LanguageModel,
        "classify": Classifier,
        "tune-bert": TunedBert,
        "tune-gpt": TunedGpt,
        "tune-pythia": TunedPythia,
    }
    model = kinds[config.task](config, inputs, outputs)
    for weight in (p for p in model.parameters() if p.ndim == 2):
        if config.init == "xavier":
            nn.init.xavier_uniform_(weight)
        elif config.init == "normal":
            nn.init.normal_(weight, std=0.02)
    return model


def first_attention(model: nn.Module) -> dict[str, Tensor]:
    """The attention weights of layer 0, with any LoRA update added."""
    weights = {}
    for name, module in model.named_modules():
        if re.search(r"\.0\.(\w*attn|attention)\.", name) and not re.search(
            "lora|base_layer", name
        ):
            weight = getattr(module, "weight", None)
            if weight is not None and weight.ndim == 2:
                update = module.get_delta_weight("default") if hasattr(module, "lora_A") else 0
                weights[f"{name}.weight"] = (weight + update).detach().contiguous()
    return weights
