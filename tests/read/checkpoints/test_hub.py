import pytest

from specstop.errors import OptionError
from specstop.read.hub import cached_model, locate_model


def test_an_id_is_found_at_its_revision_and_nothing_else_is(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repo = tmp_path / "models--org--tiny"
    (repo / "refs").mkdir(parents=True)
    for branch, commit in (("main", "aaa"), ("step1000", "bbb")):
        (repo / "refs" / branch).write_text(commit)
        (repo / "snapshots" / commit).mkdir(parents=True)
        (repo / "snapshots" / commit / "config.json").write_text("{}")
    assert locate_model("org/tiny").name == "aaa"
    assert cached_model("org/tiny", "step1000").name == "bbb"
    assert cached_model("org/tiny", "other") is cached_model("../not/an id") is None
    with pytest.raises(OptionError, match="hf download"):
        locate_model("org/other")
