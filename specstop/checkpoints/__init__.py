"""Files: finding, ordering and reading checkpoints, metrics and spectrum logs."""
