"""What trainers log: one file a format, and one step that lines it up with the checkpoints."""
