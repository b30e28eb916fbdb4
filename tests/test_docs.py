import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXAMPLES = {
    f"{page.name}:{number}": code
    for page in sorted((ROOT / "docs").glob("*.md"))
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_example_runs_and_prints_a_verdict(name, sample, tmp_path, monkeypatch, capsys):
    shutil.copytree(sample, tmp_path / sample.name)
    monkeypatch.chdir(tmp_path)
    exec(EXAMPLES[name], {"__name__": "example"})
    assert re.search(r"^(stop|continue|inconclusive)\b", capsys.readouterr().out, re.MULTILINE)


def test_the_readme_shows_the_real_scan(command, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert command("scan", "sample_checkpoints/").stdout in (ROOT / "README.md").read_text()
