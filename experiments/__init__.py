"""The training script and the study behind docs/evidence.md. Not installed."""
