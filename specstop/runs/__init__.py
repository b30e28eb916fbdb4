"""Finding a run, ordering its checkpoints, and storage."""
