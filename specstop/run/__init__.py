"""A run as a value, its clock, and all that a restart means."""
