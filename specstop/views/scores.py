"""The table of what was scored."""

from collections.abc import Sequence

from specstop.measuring.scores import Score
from specstop.views.text import Grid, number, percent, span, table

DIGITS = 5


def score_table(scores: Sequence[Score], unit: str, metric: str, goal: str) -> Grid:
    """Checkpoints first, then means, each in order of time."""
    best = (min if goal == "min" else max)(scores, key=lambda score: score.value)
    ordered = sorted(
        scores, key=lambda s: (s.with_base, s.start != s.end, s.start, s.end, s.base_share)
    )
    rows = [
        [
            span(s.start, s.end),
            percent(s.base_share or None),
            number(s.value, DIGITS),
            "best" if s is best else "",
        ]
        for s in ordered
    ]
    shown = [0, 1, 2, 3] if any(score.with_base for score in scores) else [0, 2, 3]
    header = [f"{unit}s", "base", metric, ""]
    return [header[at] for at in shown], [[row[at] for at in shown] for row in rows]


def score_lines(scores: Sequence[Score], unit: str, metric: str, goal: str) -> list[str]:
    return ["", *table(*score_table(scores, unit, metric, goal), left=0)] if scores else []
