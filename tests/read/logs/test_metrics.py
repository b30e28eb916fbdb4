import json
import shutil

import pytest

import specstop
from specstop.errors import MetricsError
from tests.support.planted import paper_run, write_run


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("two"), paper_run([1, 2], 16))


@pytest.mark.parametrize(
    "data",
    [
        b"epoch,val_loss\n1,2.5\n2,1.25\n",
        b"\xef\xbb\xbfEpoch;Val Loss\r\n1;2,5\r\n2;1,25\r\n",
        b"My run, by epoch\n\nEPOCH\tval/loss\n1\t2.5\n\t\n\n2\t1.25\n",
        b'sep=,\n"epoch","val_loss"\n1,"2,5"\n2,"1,25"\nTotal,3.75\n',
        b"epoch,step,loss,val_loss\n1,5,9,\n1,9,,2.5\n2,15,8,\n2,19,,1.25\n",
        b"epoch  eval_loss\n1  2.5\n2  1.25\n3  nan\n",
        "epoch|valid_loss\n1|2.5\n2|1.25".encode("utf-16"),
        b'{"log_history": [{"epoch": 1, "eval_loss": 2.5}, {"epoch": 2, "eval_loss": 1.25}]}',
    ],
)
def test_files_as_people_save_them(data, two, tmp_path):
    (tmp_path / "m").write_bytes(data)
    found = specstop.scan(two, metrics=tmp_path / "m").validation
    epochs, values = found.curves[found.metric]
    assert (list(epochs[:2]), list(values[:2])) == ([1, 2], [2.5, 1.25])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("epoch,val_loss\n1,2,5\n", "line 2 has more cells"),
        ("epoch,val_loss\n1,2\n2,oops\n", "line 3: 'oops'"),
        ("epoch,bleu\n1,2\n", "metric= with one of: bleu"),
        ("a,b\n1,2\n", "epoch or step"),
        ("epoch;val_loss\n1;1,250\n2;1,125\n", "thousands or decimals"),
        ('epoch,note,val_loss\n1,"oh,2\n2,x,1\n', "quote is broken"),
        ("epoch,val_loss,eval_loss\n1,2,3\n2,1,2\n", "val_loss and eval_loss, which differ"),
        ("epoch,val_loss,Val Loss\n1,2,3\n2,1,2\n", "two columns are named"),
        ("epoch,step,iter,val_loss\n1,2,3,1\n2,4,6,2\n", "step and iter, which differ"),
        ("epoch,step,val_loss\n1,5,3\n1,9,2\n2,5,2\n2,9,1\n", "steps that start again"),
        ("epoch,step,val_loss\n1,-5,3\n2,9,1\n", "negative"),
        ("epoch,step,val_loss\n2,5,3\n1,9,1\n", "gives no epoch"),
        ("step,val_loss\n50,3\n100,1\n", "steps_per_epoch=N"),
        ("epoch,val_loss\n8,3\n9,1\n", "and no checkpoint"),
    ],
)
def test_what_is_unclear_is_named(text, cause, two, tmp_path):
    (tmp_path / "m").write_text(text)
    with pytest.raises(MetricsError, match=cause):
        specstop.scan(two, metrics=tmp_path / "m")


@pytest.mark.parametrize("rule", ["window", "peak"])
def test_metrics_never_change_a_verdict(rule, planted, tmp_path):
    run = shutil.copytree(planted, tmp_path / "run")
    bare = specstop.scan(run, rule=rule)
    assert bare.validation is None and bare.verdict.should_stop
    for best in (3, 50):
        rows = "".join(f"{epoch},{1 + abs(epoch - best)}\n" for epoch in range(1, 61))
        (run / "metrics.csv").write_text("epoch,val_loss\n" + rows)
        result = specstop.scan(run, rule=rule)
        assert (result.verdict, result.phases) == (bare.verdict, bare.phases)
        assert result.validation.best_position == best
        assert result.validation.regret == abs(bare.verdict.position - best)
    (run / "metrics.csv").write_bytes(b"\0\1 broken")
    result = specstop.scan(run, rule=rule)
    assert result.verdict == bare.verdict and "Metrics left out" in " ".join(result.warnings)


def test_another_file_and_a_metric_that_should_rise(planted, tmp_path):
    history = [{"epoch": epoch, "eval_accuracy": epoch / 100} for epoch in (1, 60)]
    (tmp_path / "state.json").write_text(json.dumps({"log_history": history}))
    result = specstop.scan(
        planted, metrics=tmp_path / "state.json", metric="Eval Accuracy", rule="window"
    )
    assert (result.validation.best, result.validation.interpolated) == (0.6, True)
    assert result.validation.regret == pytest.approx(1 - result.verdict.position / 60)


def test_the_metrics_of_real_trainers_are_found(zoo):
    lightning = specstop.scan(zoo / "lightning_omegaconf/lightning_logs/version_0/checkpoints")
    assert (lightning.validation.best, lightning.validation.best_position) == (
        pytest.approx(0.80344, abs=1e-5),
        3,
    )
    trainer = specstop.scan(zoo / "hf_trainer").validation
    assert (trainer.best, trainer.best_position) == (pytest.approx(3.10196, abs=1e-5), 3)
