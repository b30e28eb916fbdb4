"""When to stop training a Transformer, from the eigenvalues of one attention matrix.

This is the whole public API, with the two callbacks in `specstop.live`. Each name is imported
when it is first used, so that `specstop --help` loads no numerical library.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from specstop.errors import SpecstopError
from specstop.version import __version__ as __version__

if TYPE_CHECKING:
    from specstop.analysis.backtest import backtest
    from specstop.analysis.fit import fit, fit_matrix
    from specstop.analysis.matrices import matrices
    from specstop.analysis.scan import scan
    from specstop.analysis.survey import survey
    from specstop.live.monitor import Monitor
    from specstop.live.watch import watch
    from specstop.render.report import report
    from specstop.spectral.calibration import calibrate_c

__all__ = [
    "Monitor",
    "SpecstopError",
    "backtest",
    "calibrate_c",
    "fit",
    "fit_matrix",
    "matrices",
    "report",
    "scan",
    "survey",
    "watch",
]

_HOMES = {
    "Monitor": "live.monitor",
    "backtest": "analysis.backtest",
    "calibrate_c": "spectral.calibration",
    "fit": "analysis.fit",
    "fit_matrix": "analysis.fit",
    "matrices": "analysis.matrices",
    "report": "render.report",
    "scan": "analysis.scan",
    "survey": "analysis.survey",
    "watch": "live.watch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'specstop' has no attribute {name!r}")
    return getattr(import_module(f"specstop.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
