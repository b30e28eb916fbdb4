"""A sample of `make sweep`."""

import pytest

from experiments.sweep import adapters, models
from specstop.naming.keys import TABLE

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    "kind", ["llava", "qwen3_next", "nemotron_h", "olmo_hybrid", "sarvam_moe", "swinv2", "deberta"]
)
def test_a_models_v_is_its_own_live_and_saved(kind):
    assert models.check(kind).result == "right"


def test_the_sweep_sees_a_wrong_layout(monkeypatch):
    monkeypatch.setitem(TABLE["models"]["bloom"], "query_key_value", "stacked")
    assert models.check("bloom").result == "wrong"


@pytest.mark.parametrize("kind", ["IA3", "LOHA", "LOKR", "OFT", "VERA"])
def test_an_adapter_is_merged_live_and_never_read_as_its_base(kind):
    assert [outcome.result for outcome in adapters.check(kind)] == ["right", "refused", "refused"]


def test_every_layout_names_its_source():
    assert all(row["source"] for row in TABLE["models"].values())
