"""Verdicts while a job trains: watch, Monitor and the trainer callbacks."""
