import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import specstop
from specstop.errors import MatrixError, RunError
from tests.support.planted import V


def write(root, name, value, key=V, **beside):
    """A checkpoint whose every eigenvalue is `value`."""
    path = root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    state = {key: torch.eye(4, dtype=torch.float64) * value**0.5}
    if name.endswith(".safetensors"):
        save_file(state, path)
    else:
        torch.save({"model": state, **beside} if beside else state, path)


def found(root, **options):
    result = specstop.scan(root, **options)
    assert not result.skipped
    return result.unit, [(row.position, round(row.lambda_max)) for row in result]


@pytest.mark.parametrize(
    ("template", "unit"),
    [
        ("epoch_{n}.pt", "epoch"),
        ("model-ep{n:03}.pth", "epoch"),
        ("gpt2_124M_epoch{n}_loss{loss}.pt", "epoch"),
        ("loss={loss}-epoch={n:02}.ckpt", "epoch"),
        ("weights.{n:02}-{loss}.pt", "epoch"),
        ("lr3e-4_{n}_epoch.pt", "epoch"),
        ("net_{n}_d512.pt", "epoch"),
        ("model_{n}.safetensors", "epoch"),
        ("2024-01-0{down}_ckpt_{n}.pt", "epoch"),
        ("checkpoint{n}.pt", "epoch"),
        ("my-model_{n}.pt", "epoch"),
        ("epochs100_epoch{n}.pt", "epoch"),
        ("model_and_optimizer_epoch{n}.pt", "epoch"),
        ("checkpoint-{n}.pth.tar", "epoch"),
        ("iter_{n:07}.pt", "step"),
        ("checkpoint-{n}/model.safetensors", "step"),
        ("global_step{n}/mp_rank_00_model_states.pt", "step"),
        ("out/checkpoints/epoch_{n}/weights.pt", "epoch"),
        ("step_{n}/model/pytorch_model.bin", "step"),
    ],
)
def test_names_give_numeric_order(template, unit, tmp_path):
    for down, n in enumerate((10, 2, 1), 1):
        write(tmp_path, template.format(n=n, loss=f"{5 / n:.3f}", down=down), n)
    assert found(tmp_path) == (unit, [(1, 1), (2, 2), (10, 10)])


def test_a_bare_number_is_settled_by_the_file_or_else_guessed_aloud(tmp_path):
    for n in (5, 10):
        write(tmp_path / "said", f"ckpt_{n}.pt", n, epoch=n - 1, global_step=100 * n)
        write(tmp_path / "unsaid", f"ckpt_{n}00.pt", n)
    assert found(tmp_path / "said") == ("epoch", [(5, 5), (10, 10)])
    assert found(tmp_path / "unsaid") == ("step", [(500, 5), (1000, 10)])
    assert "taken as steps" in specstop.scan(tmp_path / "unsaid").warnings[0]


def test_copies_and_other_files_do_not_count(tmp_path):
    for n in (1, 2, 3):
        write(tmp_path, f"epoch_{n}.pt", n, epoch=n)
        write(tmp_path, f"epoch_{n}_ema.pt", 50 + n)
        write(tmp_path, f"optimizer_{n}.pt", 60 + n)
        write(tmp_path, f"predictions_{n}.pt", 70 + n)
    for name, n in (("best.pt", 2), ("last.pt", 3), ("best_epoch_2.pt", 2), ("final/model.pt", 3)):
        write(tmp_path, name, n, epoch=n)
    write(tmp_path, "model.safetensors", 3)
    (tmp_path / "train.bin").write_bytes(b"tokens")
    (tmp_path / "._epoch_9.pt").write_bytes(b"resource fork")
    assert found(tmp_path) == ("epoch", [(1, 1), (2, 2), (3, 3)])
    write(tmp_path, "last.pt", 4, epoch=4)
    assert found(tmp_path)[1][-1] == (4, 4)


def test_a_checkpoint_marked_best_counts_if_it_is_no_copy(tmp_path):
    for name, n in (
        ("epoch_1.pt", 1),
        ("epoch_2_best.pt", 2),
        ("epoch_3.pt", 3),
        ("best_e4.pt", 3),
    ):
        write(tmp_path, name, n)
    assert found(tmp_path) == ("epoch", [(1, 1), (2, 2), (3, 3)])


def test_names_that_count_steps_win_over_the_epoch_inside(tmp_path):
    for n in (1, 2):
        write(tmp_path, f"step_{n}00.pt", n, epoch=n)
    assert found(tmp_path) == ("step", [(100, 1), (200, 2)])
    assert specstop.fit(tmp_path, at=200)[0].epoch == 2


def test_a_folder_with_several_models_asks_which(tmp_path):
    for n in (1, 2):
        write(tmp_path, f"epoch_{n}/student.pt", n)
        write(tmp_path, f"epoch_{n}/teacher.pt", 10 + n)
    with pytest.raises(MatrixError, match=r"student.pt, teacher.pt"):
        specstop.scan(tmp_path)
    assert found(tmp_path, glob="*/teacher.pt") == ("epoch", [(1, 11), (2, 12)])


def test_fractional_epochs_make_a_run_count_steps(tmp_path):
    for step in (50, 100, 150):
        write(tmp_path, f"checkpoint-{step}/model.safetensors", step)
        state = {"epoch": step / 100, "global_step": step}
        (tmp_path / f"checkpoint-{step}/trainer_state.json").write_text(json.dumps(state))
    assert found(tmp_path) == ("step", [(50, 50), (100, 100), (150, 150)])
    assert [row.epoch for row in specstop.scan(tmp_path)] == [0.5, 1, 1.5]
    assert specstop.fit(tmp_path / "checkpoint-50")[0].position == 50


def test_fairseq_mixes_epoch_and_update_checkpoints(tmp_path):
    for name, updates in (
        ("checkpoint_1_5.pt", 5),
        ("checkpoint1.pt", 8),
        ("checkpoint_2_10.pt", 10),
    ):
        write(tmp_path, name, updates, optimizer_history=[{"num_updates": updates}])
    assert found(tmp_path) == ("step", [(5, 5), (8, 8), (10, 10)])


def test_accelerate(tmp_path):
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    project = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True)
    accelerator = Accelerator(cpu=True, project_config=project)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8)
    accelerator.prepare(layer, torch.optim.Adam(layer.parameters()))
    for value in (1, 2, 3):
        layer.self_attn.in_proj_weight.data[16:] = torch.eye(8) * value**0.5
        accelerator.save_state()
    assert found(tmp_path)[1] == [(0, 1), (1, 2), (2, 3)]


def test_a_prefix_may_appear_in_mid_run(tmp_path):
    for n, prefix in enumerate(("", "module.", "_orig_mod.module."), 1):
        write(tmp_path, f"epoch_{n}.pt", n, key=prefix + V)
    assert found(tmp_path) == found(tmp_path, matrix=V) == ("epoch", [(1, 1), (2, 2), (3, 3)])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("version_0/checkpoints/epoch={n}.ckpt", "version_1/checkpoints/epoch=7.ckpt"),
        ("4711/epoch_{n}.pt", "4712/epoch_{n}.pt"),
        ("small_epoch{n}.pt", "large_epoch1{n}.pt"),
        ("seed1_epoch{n}.pt", "seed2_epoch{n}.pt"),
    ],
)
def test_two_runs_are_listed_and_never_merged(first, second, tmp_path):
    for n in (1, 2):
        write(tmp_path, first.format(n=n), n)
        write(tmp_path, second.format(n=n), 10 + n)
    with pytest.raises(RunError) as caught:
        specstop.scan(tmp_path)
    assert first[:4] in str(caught.value) and second[:4] in str(caught.value)
    assert found(tmp_path, glob=first.format(n="*")) == ("epoch", [(1, 1), (2, 2)])


def test_a_position_regex_orders_what_names_do_not(tmp_path):
    for n in (30, 4):
        write(tmp_path, f"x{n}y{100 - n}.weights", n)
    options = {"glob": "**/*.weights", "position_regex": r"x(?P<step>\d+)"}
    assert found(tmp_path, **options) == ("step", [(4, 4), (30, 30)])


def test_the_search_skips_hidden_folders_and_environments_and_ends_in_loops(tmp_path):
    for n in (1, 2):
        write(tmp_path, f"runs/a/epoch_{n}.pt", n)
    shutil.copytree(tmp_path / "runs", tmp_path / ".cache")
    shutil.copytree(tmp_path / "runs", tmp_path / "env")
    (tmp_path / "env/pyvenv.cfg").touch()
    for name in ("runs/up", "runs/a/step_1", "again"):
        (tmp_path / name).symlink_to(tmp_path)
    (tmp_path / "itself").symlink_to(tmp_path / "itself")
    assert [row.path for row in specstop.scan(tmp_path)] == [
        "runs/a/epoch_1.pt",
        "runs/a/epoch_2.pt",
    ]


def test_a_lone_model_has_no_position_and_several_have_no_order(tmp_path):
    write(tmp_path, "one.pt", 1)
    assert found(tmp_path)[1] == [(None, 1)]
    write(tmp_path, "other.pt", 2)
    with pytest.raises(RunError, match="position_regex="):
        specstop.scan(tmp_path)


def test_warnings_about_the_history(tmp_path):
    for step in (4000, 4500, 5000):
        write(tmp_path, f"checkpoint-{step}/model.safetensors", 1)
    early, frozen = specstop.scan(tmp_path).warnings
    assert "save_total_limit" in early and "never changes" in frozen


def test_a_shape_that_changes_is_an_error(tmp_path):
    write(tmp_path, "epoch_1.pt", 1)
    torch.save({V: torch.eye(5)}, tmp_path / "epoch_2.pt")
    with pytest.raises(MatrixError, match=r"\(4, 4\) in epoch_1.pt to \(5, 5\) in epoch_2.pt"):
        specstop.scan(tmp_path)


@pytest.mark.parametrize(
    ("seeds", "frozen_k", "kept"),
    [
        ([1, 9, 3, 4, 9], True, [1, 3, 4, 5]),
        ([1, 9, 3, 4, 9], False, [1, 2, 3, 4, 5]),  # another matrix shows that it is no copy
        ([1, 2, 3, 1, 2, 3], True, [1, 2, 3, 4, 5, 6]),  # the same training, run again
    ],
)
def test_only_a_copy_of_a_later_checkpoint_is_skipped(tmp_path, seeds, frozen_k, kept):
    for epoch, seed in enumerate(seeds, 1):
        v, k = (
            torch.randn(32, 32, generator=torch.Generator().manual_seed(s))
            for s in (seed, 0 if frozen_k else epoch)
        )
        save_file({V: v, V.replace("v_proj", "k_proj"): k}, tmp_path / f"epoch_{epoch}.safetensors")
    for result in specstop.fit(tmp_path, "*"):
        assert [row.position for row in result] == kept
