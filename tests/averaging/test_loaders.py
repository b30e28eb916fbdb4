"""The mean loads in libraries too heavy for `make test`. `make test-loaders` runs these."""

import pytest
import torch

import specstop
from tests.support.models import trained

pytestmark = [pytest.mark.loaders, pytest.mark.filterwarnings("ignore")]
WHOLE = {"start": 1, "end": 3}


def mean_of(states):
    return {key: sum(s[key].float() for s in states) / len(states) for key in states[0]}


def floats(model):
    return {key: tensor.float().clone() for key, tensor in model.state_dict().items()}


def unet():
    from diffusers import UNet2DConditionModel

    return UNet2DConditionModel(
        block_out_channels=(32,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        layers_per_block=1,
        cross_attention_dim=32,
    )


def test_sentence_transformers(tmp_path):
    from sentence_transformers import SentenceTransformer, models
    from transformers import BertConfig, BertModel, BertTokenizer

    BertModel(
        BertConfig(vocab_size=8, hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    ).save_pretrained(tmp_path / "bert")
    words = "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a"
    BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(tmp_path / "bert")

    def make():
        parts = models.Transformer(str(tmp_path / "bert")), models.Pooling(16), models.Dense(16, 8)
        return SentenceTransformer(modules=[*parts, models.Normalize()], device="cpu")

    states = []
    for step in (1, 2, 3):
        (model := trained(make, step)).save(str(tmp_path / f"run/checkpoint-{step}"))
        states.append(floats(model))
    specstop.average(tmp_path / "run", tmp_path / "out", **WHOLE)
    loaded = SentenceTransformer(str(tmp_path / "out"), device="cpu")
    torch.testing.assert_close(floats(loaded), mean_of(states))
    assert loaded.encode("a a").shape == (8,)


def test_a_diffusers_pipeline(tmp_path):
    from diffusers import DDPMPipeline, DDPMScheduler

    states = []
    for step in (1, 2, 3):
        pipeline = DDPMPipeline(model := trained(unet, step), DDPMScheduler(77))
        pipeline.save_pretrained(tmp_path / f"run/checkpoint-{step}")
        states.append(floats(model))
    specstop.average(tmp_path / "run", tmp_path / "out", **WHOLE)
    loaded = DDPMPipeline.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(floats(loaded.unet), mean_of(states))
    assert loaded.scheduler.config.num_train_timesteps == 77


@pytest.mark.parametrize("rank", [4, 16])
@pytest.mark.parametrize("with_metadata", [False, True])
def test_a_diffusers_lora(rank, with_metadata, tmp_path):
    from diffusers import StableDiffusionPipeline as Pipeline
    from diffusers.utils import convert_state_dict_to_diffusers
    from peft import LoraConfig, get_peft_model_state_dict

    config = LoraConfig(r=rank, lora_alpha=3 if with_metadata else rank, target_modules=["to_v"])

    def adapted():
        (model := unet()).add_adapter(config)
        return model

    def fused(folder):
        torch.manual_seed(0)
        model = unet()
        model.load_lora_adapter(
            folder, prefix="unet", weight_name="pytorch_lora_weights.safetensors"
        )
        model.fuse_lora()
        return {k: t for k, t in floats(model).items() if "lora" not in k}

    for step in (1, 2, 3):
        layers = get_peft_model_state_dict(trained(adapted, step))
        more = {"unet_lora_adapter_metadata": config.to_dict()} if with_metadata else {}
        layers = layers if with_metadata else convert_state_dict_to_diffusers(layers)
        Pipeline.save_lora_weights(tmp_path / f"run/checkpoint-{step}", layers, **more)
    specstop.average(tmp_path / "run", tmp_path / "out", **WHOLE)
    each = [fused(tmp_path / f"run/checkpoint-{step}") for step in (1, 2, 3)]
    assert any((each[0][key] != each[1][key]).any() for key in each[0])
    torch.testing.assert_close(fused(tmp_path / "out"), mean_of(each))
