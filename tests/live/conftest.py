import pytest

import specstop


@pytest.fixture(scope="session")
def replayed(planted, tmp_path_factory):
    """For each rule, what backtest's live replay of the planted run chooses, and when."""
    metrics = tmp_path_factory.mktemp("metrics") / "metrics.csv"
    metrics.write_text("epoch,val_loss\n1,2\n60,1\n")
    (run,) = specstop.backtest(planted, metrics=metrics).runs
    live = {trial.rule: trial for trial in run.trials if trial.mode == "live"}
    assert all(
        live[rule].status == "stop" and live[rule].decided_at < 60 for rule in ("window", "peak")
    )
    return {rule: (trial.position, trial.decided_at) for rule, trial in live.items()}
