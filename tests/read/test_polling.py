"""A poll costs what is new."""

from specstop.commands.shared import open_run
from specstop.options import Options
from specstop.read import worker
from specstop.read.logs import delimited
from specstop.read.request import Request
from tests.support.planted import spectrum, write_checkpoint


def test_a_poll_opens_only_new_checkpoints_and_parses_only_new_lines(tmp_path, monkeypatch):
    opened, parsed = [], []
    open_model, read = worker.open_model, delimited.read

    def grow(epochs):
        for epoch in epochs:
            write_checkpoint(tmp_path, epoch, spectrum(3 - epoch / 100, 0.1, 32))
            with (tmp_path / "metrics.csv").open("a") as log:
                log.write(f"{epoch},{1 / epoch}\n")

    def counted(source, lines, *rest):
        parsed.extend(lines)
        return read(source, iter(parsed), *rest)

    (tmp_path / "metrics.csv").write_text("epoch,loss\n")
    grow(range(1, 21))
    reader = open_run(tmp_path, Request(), Options.of({}))
    reader.poll(growing=True)
    monkeypatch.setattr(
        worker, "open_model", lambda s, o: opened.append(s.path) or open_model(s, o)
    )
    monkeypatch.setattr(delimited, "read", counted)
    grow([21])
    run = reader.poll(growing=True)
    assert (len(run.saves), len(run.record)) == (21, 21)
    assert opened == ["epoch_21.safetensors"] and parsed == ["epoch,loss\n", f"21,{1 / 21}\n"]
