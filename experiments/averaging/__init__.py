"""The trainings on which the span of `specstop average` is tuned and scored."""
