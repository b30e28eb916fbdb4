"""The exact mean of checkpoints, written in their own layout. Which ones is decided elsewhere."""
