"""From files or a live model to a Run."""
