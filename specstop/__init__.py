"""When to stop training a Transformer, from one attention matrix and the training loss.

This is the whole public API, with the two callbacks in `specstop.live`. Most names are imported
when they are first used, so that `specstop --help` loads no numerical library.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from specstop.display import Results
from specstop.errors import (
    CheckpointError,
    ClusterError,
    LogError,
    MatrixError,
    MetricsError,
    OptionError,
    OutputError,
    RunError,
    RunFinishedError,
    SpecstopError,
    WatchTimeoutError,
)
from specstop.version import __version__ as __version__

if TYPE_CHECKING:
    from specstop.analysis.average import AverageResult, average
    from specstop.analysis.backtest import BacktestResult, backtest
    from specstop.analysis.compare import CompareResult, compare
    from specstop.analysis.diff import DiffResult, diff
    from specstop.analysis.fit import fit, fit_matrix
    from specstop.analysis.matrices import Listed, matrices
    from specstop.analysis.results import Checkpoint, FitResult, ScanResult
    from specstop.analysis.scan import scan
    from specstop.analysis.survey import SurveyResult, survey
    from specstop.live.monitor import Monitor
    from specstop.live.watch import watch
    from specstop.render.report import report
    from specstop.rules.verdict import Status, Verdict
    from specstop.spectral.calibration import Calibration, calibrate_c
    from specstop.spectral.tail import TailFit

__all__ = [
    "AverageResult",
    "BacktestResult",
    "Calibration",
    "Checkpoint",
    "CheckpointError",
    "ClusterError",
    "CompareResult",
    "DiffResult",
    "FitResult",
    "Listed",
    "LogError",
    "MatrixError",
    "MetricsError",
    "Monitor",
    "OptionError",
    "OutputError",
    "Results",
    "RunError",
    "RunFinishedError",
    "ScanResult",
    "SpecstopError",
    "Status",
    "SurveyResult",
    "TailFit",
    "Verdict",
    "WatchTimeoutError",
    "average",
    "backtest",
    "calibrate_c",
    "compare",
    "diff",
    "fit",
    "fit_matrix",
    "matrices",
    "report",
    "scan",
    "survey",
    "watch",
]

_HOMES = {
    "analysis.average": ("AverageResult", "average"),
    "analysis.backtest": ("BacktestResult", "backtest"),
    "analysis.compare": ("CompareResult", "compare"),
    "analysis.diff": ("DiffResult", "diff"),
    "analysis.fit": ("fit", "fit_matrix"),
    "analysis.matrices": ("Listed", "matrices"),
    "analysis.results": ("Checkpoint", "FitResult", "ScanResult"),
    "analysis.scan": ("scan",),
    "analysis.survey": ("SurveyResult", "survey"),
    "live.monitor": ("Monitor",),
    "live.watch": ("watch",),
    "render.report": ("report",),
    "rules.verdict": ("Status", "Verdict"),
    "spectral.calibration": ("Calibration", "calibrate_c"),
    "spectral.tail": ("TailFit",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"specstop.{module}"), name)
    raise AttributeError(f"module 'specstop' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
