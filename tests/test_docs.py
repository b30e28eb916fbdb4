import re
import shutil
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
EXAMPLES = {
    f"{page.name}:{number}": code
    for page in sorted((ROOT / "docs").glob("*.md"))
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}
VERDICTS = {"cli.md:0": "stop", "live.md:0": "continue", "live.md:1": "continue"}


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_example_runs_and_prints_a_verdict(name, sample, tmp_path, monkeypatch, capsys):
    shutil.copytree(sample, tmp_path / sample.name)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec(EXAMPLES[name], {"__name__": "example"})
    assert re.findall(
        r"^(stop|continue|inconclusive)\b", capsys.readouterr().out, re.MULTILINE
    ) == [VERDICTS[name]]


@pytest.mark.parametrize(
    ("line", "shown"), re.findall(r"(?ms)^\$ specstop (.*?)\n(.*?)(?=^\$|^```)", README.read_text())
)
def test_the_readme_shows_real_output(line, shown, command, monkeypatch):
    monkeypatch.chdir(ROOT)
    printed = command(*line.split()).stdout
    assert printed.startswith(shown[:-2]) if shown.endswith("…\n") else printed == shown
