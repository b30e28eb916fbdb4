import csv
import json

import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import save_file

import specstop
from tests.support.planted import rotation

Q, UP = "layers.{}.attn.q_proj.weight".format, "layers.{}.mlp.up.weight".format


def update(weight, share, singular_values):
    """With these singular values, scaled to a share of the weight's norm."""
    count = len(singular_values)
    planted = rotation(64)[:, :count] * singular_values @ rotation(64, 1)[:count]
    return planted * share * np.linalg.norm(weight) / np.linalg.norm(planted)


@pytest.fixture
def pair(tmp_path, rng):
    base = {key(layer): rng.standard_t(3, (64, 64)) for key in (Q, UP) for layer in (0, 2, 10)}
    tuned = dict(base)
    for key, share, values in ((Q(0), 0.3, [1, 1, 1]), (Q(10), 0.1, [2, 1]), (UP(10), 0.2, [1])):
        tuned[key] = base[key] + update(base[key], share, values)
    extra = {"model.head.weight": np.ones((2, 64))}
    save_file(base, tmp_path / "base.safetensors")
    save_file({f"model.{k}": w for k, w in tuned.items()} | extra, tmp_path / "tuned.safetensors")
    return tmp_path / "base.safetensors", tmp_path / "tuned.safetensors", base, tuned


def test_planted_updates_are_recovered(pair):
    *paths, base, tuned = pair
    result = specstop.diff(*paths)
    found = {
        m.key.removeprefix("model."): (m.change, m.update_stable_rank) for m in result.matrices
    }
    assert found == dict.fromkeys(base, (0, None)) | {
        Q(0): pytest.approx((0.3, 3)),
        Q(10): pytest.approx((0.1, 1.25)),
        UP(10): pytest.approx((0.2, 1)),
    }
    first = result.changed[0]
    alphas = [specstop.fit_matrix(weights[Q(0)]).alpha for weights in (base, tuned)]
    assert [first.alpha_before, first.alpha_after] == pytest.approx(alphas)
    assert [(g.name, g.matrices) for g in result.by_kind] == [("attn.q_proj", 2), ("mlp.up", 1)]
    before, after = (np.stack([weights[Q(10)], weights[UP(10)]]) for weights in (base, tuned))
    together = np.linalg.norm(after - before) / np.linalg.norm(before)
    assert [(g.name, g.change) for g in result.by_layer][1] == ("10", pytest.approx(together))
    assert "model.head.weight" in result.warnings[0]


def test_every_output_agrees(pair, command, tmp_path):
    paths, plot = pair[:2], tmp_path / "map.png"
    document = json.loads(command("diff", *paths, "--json", "--plot", plot).stdout)
    rows = list(csv.DictReader(command("diff", *paths, "--csv").stdout.splitlines()))
    result = specstop.diff(*paths)
    changes = [matrix["change"] for matrix in document["matrices"]]
    assert changes == [float(row["change"]) for row in rows] == list(result.to_pandas().change)
    assert "in 3 of 6 matrices" in " ".join(command("diff", *paths).stdout.split())
    assert np.nanmax(result.plot().axes[0].images[0].get_array()) == pytest.approx(30)
    assert plot.stat().st_size and "attn.q_proj" in result._repr_html_()
    assert "no matrix" in " ".join(
        command("diff", paths[0], paths[0], "--plot", plot).stdout.split()
    )


def test_what_cannot_be_compared_is_named(pair, tmp_path):
    with pytest.raises(specstop.OptionError, match="no adapter"):
        specstop.diff(pair[1])
    save_file({"other.weight": np.ones((4, 4))}, tmp_path / "other.safetensors")
    with pytest.raises(specstop.MatrixError, match="share no matrix"):
        specstop.diff(pair[0], tmp_path / "other.safetensors")
    save_file(pair[2] | {Q(2): np.full((64, 64), np.nan)}, pair[1])
    assert f"NaN or infinite values in '{Q(2)}'" in specstop.diff(*pair[:2]).warnings[0]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_is_what_peft_merges_in_embeddings_and_kernels_too(tmp_path, command):
    layers = {"embed": torch.nn.Embedding(12, 12), "conv": torch.nn.Conv2d(4, 12, 3)}
    layers |= {"attn": torch.nn.ModuleDict({f"{p}_proj": torch.nn.Linear(32, 32) for p in "qkv"})}
    model = torch.nn.ModuleDict({"layers": torch.nn.ModuleList([torch.nn.ModuleDict(layers)])})
    before = {key: weight.clone() for key, weight in model.state_dict().items()}
    torch.save(before, base := tmp_path / "base.pt")
    config = peft.LoraConfig(
        r=2, target_modules=["embed", "conv", "v_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(model, config)
    model.save_pretrained(adapter := tmp_path / "adapter")
    after = model.merge_and_unload().state_dict()
    expected = {
        key: pytest.approx(float((after[key] - w).norm() / w.norm()), rel=1e-5)
        for key, w in before.items()
        if w.ndim > 1
    }
    found = json.loads(command("diff", adapter, "--base", base, "--json").stdout)["matrices"]
    assert {matrix["key"]: matrix["change"] for matrix in found} == expected
    specstop.report(adapter, tmp_path / "page.html", base=base)
    assert "in 3 of 5 matrices" in (tmp_path / "page.html").read_text()
