import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from safetensors.numpy import save_file
from threadpoolctl import threadpool_info

import specstop
from specstop.errors import OptionError
from specstop.execution import resources
from specstop.execution.executors import WAKE_SECONDS, Threads
from tests.support.planted import V
from tests.support.processes import python


def test_results_do_not_depend_on_the_workers(tmp_path, rng):
    for epoch in range(7):
        save_file({V: rng.normal(size=(300, 260))}, tmp_path / f"epoch_{epoch}.safetensors")
    one, *others = (specstop.scan(tmp_path, jobs=jobs) for jobs in (1, 2, 5))
    for other in others:
        assert all((a.eigenvalues == b.eigenvalues).all() for a, b in zip(one, other, strict=True))


def test_workers_run_side_by_side_with_one_blas_thread_each():
    together = threading.Barrier(3, timeout=60)

    def work(task):
        together.wait()
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    assert list(Threads(3).map(work, range(3), 1)) == [{1}] * 3


@pytest.mark.parametrize(
    "files",
    [
        {
            "job/cpu.max": "250000 100000",
            "job/step/cpu.max": "max 100000",
            "job/memory.max": "4000",
        },
        {
            "cpu/cpu.cfs_quota_us": "300000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "4000",
        },
    ],
)
def test_container_limits_and_affinity_bound_the_workers(files, tmp_path, monkeypatch):
    for name, text in (files | {"self/cgroup": "0::/job/step"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for name in ("CGROUPS", "PROC"):
        monkeypatch.setattr(resources, name, tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    assert [resources.worker_count(size) for size in (1, 1500, 10**6)] == [3, 2, 1]
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(2), raising=False)
    assert resources.worker_count(1) == 2


def test_the_torch_path_agrees_on_the_cpu(planted):
    for ours, theirs in zip(
        specstop.scan(planted), specstop.scan(planted, device="cpu"), strict=True
    ):
        np.testing.assert_allclose(ours.eigenvalues, theirs.eigenvalues, atol=1e-12)
    with pytest.raises(OptionError, match="cuda:99"):
        specstop.scan(planted, device="cuda:99")


@pytest.mark.parametrize(
    ("module", "extra", "options"),
    [
        ("torch", "torch", {"device": "cuda"}),
        ("distributed", "cluster", {"scheduler": "tcp://127.0.0.1:1"}),
        ("fsspec", "remote", {"run": "memory://run"}),
    ],
)
def test_a_missing_extra_gives_the_install_command(module, extra, options, planted, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(OptionError, match=rf"pip install '\.\[{extra}\]'"):
        specstop.scan(**{"run": planted} | options)


def test_ctrl_c_does_not_wait_for_a_solve(planted):
    never_ends = (
        "import threading, numpy; from specstop.cli.main import main\n"
        "numpy.linalg.eigvalsh = lambda _: print(flush=True) or threading.Event().wait()\n"
        "main()"
    )
    with python(
        "-c", never_ends, "scan", planted, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGINT)
        assert (child.wait(60), child.stderr.read()) == (130, "interrupted\n")


def test_ctrl_c_is_heeded_when_it_does_not_wake_the_main_thread(planted):
    signals_its_own_thread = """
import signal, threading, time, numpy
from specstop.cli.main import main

def solve(_):
    time.sleep(0.5)  # until the main thread waits for the result
    signal.pthread_kill(threading.get_ident(), signal.SIGINT)
    threading.Event().wait()

numpy.linalg.eigvalsh = solve
main()
"""
    words = "-c", signals_its_own_thread, "scan", planted, "--jobs", 1
    with python(*words, stderr=subprocess.PIPE) as child:
        assert (child.wait(60), child.stderr.read()) == (130, "interrupted\n")


def test_a_slow_task_is_waited_for_and_its_error_is_raised():
    def work(task):
        time.sleep(3 * WAKE_SECONDS)
        if task == "fails":
            raise TimeoutError("the store did not answer")
        return task

    results = Threads(1).map(work, ["first", "fails"], 1)
    assert next(results) == "first"
    with pytest.raises(TimeoutError, match="the store"):
        next(results)


def test_a_scan_limits_the_threads_of_numpys_blas_without_torch(planted):
    code = """
import os, sys
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "2"
import specstop, threadpoolctl
seen = lambda *_: print(*{pool["num_threads"] for pool in threadpoolctl.threadpool_info()})
specstop.fit(sys.argv[1], at=1, progress=seen)
"""
    assert subprocess.check_output([sys.executable, "-c", code, planted], text=True) == "1\n"
