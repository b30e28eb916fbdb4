import json
import os
import pty
import shutil
import signal
import subprocess
from contextlib import suppress

import pytest

import specstop
from specstop.errors import WatchTimeoutError
from tests.support.models import SPECTRA
from tests.support.planted import losses, write_checkpoint, write_run
from tests.support.processes import python

# For each epoch that it is sent: delete the one before, write half a file, pause, write the rest.
WRITER = """
import sys, time, pathlib
source, run = map(pathlib.Path, sys.argv[1:])
for line in sys.stdin:
    run.mkdir(exist_ok=True)
    name = f"epoch_{int(line)}.safetensors"
    data = (source / name).read_bytes()
    (run / f"epoch_{int(line) - 1}.safetensors").unlink(missing_ok=True)
    with open(run / name, "wb", buffering=0) as file:
        file.write(data[: len(data) // 2])
        time.sleep(0.04)
        file.write(data[len(data) // 2 :])
"""


def test_a_rotating_writer_is_followed_through_a_kill(planted, replayed, tmp_path):
    run, (position, decided) = tmp_path / "run", replayed["window"]
    words = ("-m", "specstop", "watch", run, "--interval", 0.01, "--timeout", 200, "--json")
    words += ("--log", tmp_path / "log.jsonl")
    with python("-c", WRITER, planted, run, stdin=subprocess.PIPE) as writer:

        def follow(watcher, epochs, already=0):
            for epoch in epochs:
                if epoch > already:
                    print(epoch, file=writer.stdin, flush=True)
                event = json.loads(watcher.stdout.readline())
                assert (event["position"], event["verdict"]["status"] == "stop") == (
                    epoch,
                    epoch == decided,
                )
            return event

        with python(*words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watcher:
            assert "Waiting" in watcher.stderr.readline()
            follow(watcher, range(1, 13))
        with python(*words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as watcher:
            last = follow(watcher, range(1, decided + 1), already=12)
            assert watcher.wait(60) == 0
    assert last["verdict"]["position"] == decided and (run / last["verdict"]["path"]).exists()
    assert f"epoch {position}, is not on disk" in last["cautions"][-1]


@pytest.mark.parametrize("rule", ["window", "peak"])
def test_a_finished_run_is_replayed_one_line_a_checkpoint(rule, planted, replayed, command):
    position, decided = replayed[rule]
    lines = command("watch", planted, "--rule", rule).stdout.splitlines()
    assert sum(line.startswith("epoch ") for line in lines) == decided
    assert f"STOP. Keep {planted}/epoch_{position}.safetensors" in " ".join(" ".join(lines).split())
    assert (
        len(command("watch", planted, "--rule", rule, "--csv").stdout.splitlines()) == decided + 1
    )


def watch_with(run, steps, monkeypatch, **options):
    """Do one of `steps` between each two polls; return the positions at each report."""
    reports, steps = [], iter(steps)

    def between_polls(seconds):
        if (step := next(steps, None)) is None:
            raise WatchTimeoutError("done")
        step()

    monkeypatch.setattr("specstop.commands.watch.time.sleep", between_polls)
    with pytest.raises(WatchTimeoutError):
        specstop.watch(
            run, on_checkpoint=lambda r: reports.append([c.position for c in r]), **options
        )
    return reports


def test_a_restart_replaces_the_later_positions_for_good(tmp_path, monkeypatch):
    run, log = (
        write_run(tmp_path / "run", {t: SPECTRA[t] for t in range(1, 6)}),
        tmp_path / "log.jsonl",
    )
    steps = [
        lambda: (run / "epoch_3.safetensors").write_bytes(b""),
        lambda: write_checkpoint(run, 3, SPECTRA[9]),
        lambda: write_checkpoint(run, 4, SPECTRA[10]),
    ]
    assert watch_with(run, steps, monkeypatch, log=log)[-2:] == [[1, 2, 3], [1, 2, 3, 4]]
    assert (run / "epoch_5.safetensors").exists()
    assert watch_with(run, [], monkeypatch, log=log)[-1] == [1, 2, 3, 4]


def test_a_slow_save_is_waited_for_and_is_no_restart(tmp_path, monkeypatch):
    run = write_run(tmp_path, {1: SPECTRA[1], 3: SPECTRA[3]})
    (run / "epoch_2.safetensors").touch()
    steps = [lambda: write_checkpoint(run, 2, SPECTRA[2])]
    assert watch_with(run, steps, monkeypatch) == [[1], [1, 2], [1, 2, 3]]


def test_a_broken_checkpoint_holds_nothing_up(tmp_path, monkeypatch):
    run = write_run(tmp_path, {1: SPECTRA[1], 3: SPECTRA[3]})
    (run / "epoch_2.safetensors").touch()
    assert watch_with(run, [lambda: None], monkeypatch) == [[1], [1, 3]]


def test_a_folder_that_is_written_and_deleted_file_by_file_loses_nothing(tmp_path, monkeypatch):
    def weights(epoch):
        folder = tmp_path / f"checkpoint-{epoch}0"
        write_checkpoint(folder, epoch, SPECTRA[epoch]).rename(folder / "model.safetensors")

    def state(epoch):
        text = json.dumps({"epoch": epoch, "global_step": 10 * epoch})
        (tmp_path / f"checkpoint-{epoch}0/trainer_state.json").write_text(text)

    first = tmp_path / "checkpoint-10"
    steps = [
        lambda: (weights(1), state(1)),
        lambda: weights(2),
        lambda: state(2),
        (first / "trainer_state.json").unlink,
        (first / "model.safetensors").unlink,
        first.rmdir,
        lambda: (weights(3), state(3)),
    ]
    assert watch_with(tmp_path, steps, monkeypatch, log=tmp_path / "log.jsonl") == [
        [1],
        [1, 2],
        [1, 2, 3],
    ]
    assert [row.position for row in specstop.scan(tmp_path / "log.jsonl")] == [1, 2, 3]


def test_one_file_that_is_written_over_makes_a_history(tmp_path, monkeypatch):
    import torch
    from safetensors.torch import load_file

    def save(step):
        source = write_checkpoint(tmp_path / "elsewhere", step, SPECTRA[step])
        torch.save({"model": load_file(source), "iter_num": step}, tmp_path / "run/ckpt.pt")

    (tmp_path / "run").mkdir()
    steps = [lambda n=n: save(n) for n in (10, 20, 30)]
    assert watch_with(tmp_path / "run", steps, monkeypatch)[-1] == [10, 20, 30]


def test_every_other_ending_is_not_zero(planted, tmp_path, command):
    assert "no stop within" in command("watch", tmp_path, "--timeout", 0.05, status=1).stderr
    shutil.copy(planted / "epoch_1.safetensors", tmp_path)
    command("watch", tmp_path, "--matrix", "de.9.a.v", "--interval", 0.01, status=2)
    with python("-m", "specstop", "watch", tmp_path, stdout=subprocess.PIPE) as watcher:
        watcher.stdout.readline()
        watcher.send_signal(signal.SIGINT)
        assert watcher.wait(60) == 130


def test_the_trainers_log_is_followed_but_no_job_is_ended_before_it_has_saved(
    tmp_path, monkeypatch
):
    rows = [
        json.dumps({"current_steps": s, "epoch": t, "loss": loss, "eval_loss": 1 + t}) + "\n"
        for s, t, loss, _ in losses(drop=0.3).tolist()
    ]
    notices, log = [], tmp_path / "trainer_log.jsonl"
    steps = iter(
        [
            lambda: log.write_text("".join(rows[:2]) + rows[2][:20]),
            lambda: log.write_text("".join(rows[:60])),
            lambda: write_checkpoint(tmp_path, 3, SPECTRA[3]),
        ]
    )
    monkeypatch.setattr("specstop.commands.watch.time.sleep", lambda _: next(steps)())
    verdict = specstop.watch(tmp_path, on_notice=notices.append).verdict
    assert (verdict.reason_code, verdict.path) == ("validation_stalled", "epoch_3.safetensors")
    assert any("Waiting for the job to save" in notice for notice in notices)


def test_the_live_view_ends_on_the_verdict(planted, replayed):
    master, terminal = pty.openpty()
    with python(
        "-m",
        "specstop",
        "watch",
        planted,
        stdout=terminal,
        env=os.environ | {"TERM": "xterm", "LINES": "50"},
    ) as watcher:
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(master, 65536):
                shown += chunk
        assert watcher.wait(60) == 0
    os.close(master)
    *earlier, last = shown.decode().split("\x1b[2K")
    assert any("CONTINUE" in frame for frame in earlier)
    assert "STOP. Keep" in last and f"epoch_{replayed['window'][0]}.safetensors" in last
