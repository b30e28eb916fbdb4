"""Finding a run's checkpoints, from names alone."""
