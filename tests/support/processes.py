"""Child processes and servers on loopback."""

import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _heed_ctrl_c():
    """A shell starts its background jobs with SIGINT ignored, and children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextmanager
def python(*words, **options):
    with subprocess.Popen(
        [sys.executable, *map(str, words)], cwd=ROOT, text=True, preexec_fn=_heed_ctrl_c, **options
    ) as child:
        try:
            yield child
        finally:
            child.kill()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
