from contextlib import ExitStack

import pytest
from distributed import Client

import specstop
from specstop.errors import ClusterError
from tests.support.processes import free_port, python, wait_until

# Each worker stalls in its solves for as long as its own marker file exists.
STALLING = """
import os, time, numpy
def stalling(stack, solve=numpy.linalg.eigvalsh):
    while os.path.exists({marker!r} + str(os.getpid())):
        open({marker!r} + "busy", "w").close()
        time.sleep(0.05)
    return solve(stack)
numpy.linalg.eigvalsh = stalling
"""


def test_a_cluster_gives_the_local_result_even_if_a_worker_is_killed(
    planted, tmp_path, monkeypatch
):
    expected = specstop.scan(planted)
    port, marker = free_port(), tmp_path / "stall"
    address = f"tcp://127.0.0.1:{port}"
    (tmp_path / "preload.py").write_text(STALLING.format(marker=str(marker)))
    common = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    worker = [address, "--nthreads", 1, "--no-nanny", "--preload", tmp_path / "preload.py"]
    with ExitStack() as stack:
        _, victim, _ = (
            stack.enter_context(python("-m", "dask", *words, *common))
            for words in (["scheduler", "--port", port], ["worker", *worker], ["worker", *worker])
        )
        with Client(address, timeout=120) as client:
            client.wait_for_workers(2, timeout=120)
        monkeypatch.delattr("numpy.linalg.eigvalsh")  # so only the workers can solve
        monkeypatch.chdir(planted)  # and a relative path must reach them whole
        assert specstop.scan(".", scheduler=address).checkpoints == expected.checkpoints

        (tmp_path / f"stall{victim.pid}").touch()

        def kill_in_mid_task(done, total):
            wait_until((tmp_path / "stallbusy").exists)
            victim.kill()

        result = specstop.scan(".", scheduler=address, progress=kill_in_mid_task)
        assert victim.wait(60) != 0
        assert (result.checkpoints, result.verdict) == (expected.checkpoints, expected.verdict)


def test_no_scheduler_is_a_clear_error(planted, monkeypatch):
    monkeypatch.setattr("specstop.execution.cluster.CONNECT_SECONDS", 0.5)
    with pytest.raises(ClusterError, match="no Dask scheduler answers"):
        specstop.scan(planted, scheduler=f"tcp://127.0.0.1:{free_port()}")
