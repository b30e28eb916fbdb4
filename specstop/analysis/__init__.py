"""The commands as functions. Joins files, workers and the numbers."""
