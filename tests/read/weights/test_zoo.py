import json
from pathlib import Path

import pytest

import specstop
from specstop.errors import MatrixError

CASES = 51
NEEDS = {  # the option that each case needs, and what happens without it
    "noconfig_neox": ({"heads": 4}, "heads="),
    "noconfig_falcon_mqa": ({"heads": 4}, "heads="),
    "noconfig_deepseek_mla": ({"heads": 4}, "heads="),
    "noconfig_bigcode_mha": ({"heads": 4, "layout": "per-head"}, None),
    "ema:ema": ({"within": "ema"}, None),
}


@pytest.mark.parametrize("number", range(CASES))
def test_a_case_of_the_zoo(zoo, number):
    cases = json.loads((zoo / "truth.json").read_text())
    assert len(cases) == CASES
    case = cases[number]
    run, matrix = zoo / case["dir"], case["matrix"]
    options, refusal = NEEDS.get(case["name"], ({}, None))
    if case["dir"] == "arch_clip":
        refusal = "(?s)text_model.*vision_model"
    if refusal:
        with pytest.raises(MatrixError, match=refusal):
            specstop.scan(run, matrix)
    if case["name"] == "noconfig_bigcode_mha":
        assert "--layout per-head" in specstop.scan(run).matrix.assumed

    result = specstop.scan(run, case["key"] if case["dir"] == "arch_clip" else matrix, **options)
    assert (result.matrix.key, list(result.matrix.shape)) == (case["key"], case["shape"])
    for row, truth in zip(result, case["checkpoints"], strict=True):
        assert Path(row.path) == Path(truth["path"])
        assert row.position == (truth["step"] if truth["epoch"] is None else truth["epoch"])
        assert row.epoch == truth["epoch"] and truth["step"] in (None, row.step)
        assert row.lambda_max == pytest.approx(truth["lambda_max"], rel=1e-5)
        assert row.eigenvalues.sum() == pytest.approx(truth["lambda_sum"], rel=1e-5)
    damaged = [f"epoch_{n}.pt" for n in (11, 12, 13)] if case["name"] == "damaged" else []
    assert [skipped.path for skipped in result.skipped] == damaged
