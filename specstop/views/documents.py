"""Results as JSON documents. Keys may be added here, never removed or renamed."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from specstop.commands.results import (
    FIT_ONLY,
    MEASURES,
    Checkpoint,
    FitResult,
    ScanResult,
    Training,
)
from specstop.rules.verdict import Verdict

if TYPE_CHECKING:
    from specstop.commands.average import AverageResult
    from specstop.commands.backtest import BacktestResult
    from specstop.commands.compare import CompareResult
    from specstop.commands.diff import DiffResult
    from specstop.commands.matrices import Listed
    from specstop.commands.survey import SurveyResult
    from specstop.spectral.calibration import Calibration

SCHEMA = 1
Document = dict[str, Any]


def dumps(document: Document, indent: int | None = 2) -> str:
    return json.dumps(_strict({"schema": SCHEMA} | document), indent=indent, allow_nan=False)


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _fields(record: object, *without: str) -> Document | None:
    if record is None:
        return None
    return {name: value for name, value in vars(record).items() if name not in without}


def checkpoint(row: Checkpoint) -> Document:
    document = {
        "path": row.path,
        "position": row.position,
        "epoch": row.epoch,
        "step": row.step,
        "n_eigenvalues": row.n_eigenvalues,
        "lambda_max": row.lambda_max,
        "no_fit": row.no_fit,
    }
    if row.phase is None:
        measures = {name: getattr(row, name) for name in MEASURES}
        fit = asdict(row.fit) if row.fit else {}
        beside = {"alpha_interval": fit.pop("alpha_interval", None), "label": row.label}
        return document | {"fit": fit or None} | measures | beside
    return document | {
        "phase": row.phase,
        "fit": _fields(row.fit, *FIT_ONLY),
        "indicator": _fields(row.indicator),
        "figures": [_fields(figure) for figure in row.figures],
    }


def verdict(found: Verdict) -> Document:
    return (_fields(found, "window", "cautions", "checkpoint", "advice") or {}) | {
        "figure": _fields(found.figure)
    }


def _training(training: Training | None) -> Document | None:
    if training is None:
        return None
    return (_fields(training, "curve", "offset") or {}) | {
        "looks": [_fields(test) for test in training.looks]
    }


def analysis(result: FitResult) -> Document:
    """The document of `fit`, or of `scan`."""
    document: Document = {
        "schema": SCHEMA,
        "run": result.run,
        "matrix": _fields(result.matrix) if len(result) else None,
        "unit": result.unit,
        "settings": _fields(result.settings),
        "checkpoints": [checkpoint(row) for row in result],
    }
    if isinstance(result, ScanResult):
        document |= {
            "phases": [_fields(phase) for phase in result.phases],
            "peak": _fields(result.peak),
            "window": result.window and dict(zip(("first", "last"), result.window, strict=True)),
            "verdict": verdict(result.verdict),
            "cautions": result.cautions,
            "validation": _fields(result.validation, "curves"),
            "evidence": {rule: verdict(own) for rule, own in result.evidence.items()},
            "training": _training(result.training),
            "finished": result.finished,
            "worth_averaging": result.worth_averaging,
        }
    else:
        document["frozen"] = result.frozen
    return document | {"skipped": [_fields(s) for s in result.skipped], "warnings": result.warnings}


def analyses(found: FitResult | list[FitResult]) -> Document:
    return {"results": list(map(analysis, found))} if isinstance(found, list) else analysis(found)


def average(result: AverageResult) -> Document:
    return asdict(result)


def diff(result: DiffResult) -> Document:
    return asdict(result)


def calibration(result: Calibration) -> Document:
    return vars(result) | {"cells": [_fields(cell, "samples") for cell in result.cells]}


def matrices(listed: Sequence[Listed]) -> Document:
    return {"matrices": [_fields(matrix) for matrix in listed]}


def survey(result: SurveyResult, command: str | None) -> Document:
    skipped = dict.fromkeys(s for entry in result.matrices for s in entry.scan.skipped)
    return {
        "run": result.run,
        "unit": result.unit,
        "settings": _fields(result.settings),
        "matrices": [
            vars(entry.scan.matrix)
            | {
                "rank": entry.rank,
                "heavy_share": entry.heavy_share,
                "unsteadiness": entry.unsteadiness,
                "verdict": verdict(entry.scan.verdict),
                "positions": [row.position for row in entry.scan],
                "alpha": [row.fit and row.fit.alpha for row in entry.scan],
                "x_min": [row.fit and row.fit.x_min for row in entry.scan],
            }
            for entry in result.matrices
        ],
        "unfitted": [_fields(entry) for entry in result.unfitted],
        "default": result.default and {"name": result.default.name, "rank": result.default.rank},
        "agreement": {name.rstrip("_"): value for name, value in vars(result.agreement).items()},
        "winner": result.winner and result.winner.name,
        "command": command,
        "skipped": [_fields(s) for s in skipped],
        "warnings": result.warnings,
    }


def backtest(result: BacktestResult) -> Document:
    document = asdict(result)
    for run in document["runs"]:
        run["matrix"] = run["matrix"] if run["matrix"]["key"] else None
    return document


def compare(result: CompareResult) -> Document:
    return {"runs": list(map(analysis, result.runs))}


def watch_event(result: ScanResult) -> Document:
    """One line of `watch --json`: the latest checkpoint and the verdict so far."""
    return (checkpoint(result[-1]) if len(result) else {"position": result.verdict.known_at}) | {
        "matrix": _fields(result.matrix) if len(result) else None,
        "unit": result.unit,
        "verdict": verdict(result.verdict),
        "cautions": result.cautions,
        "warnings": result.warnings,
    }
