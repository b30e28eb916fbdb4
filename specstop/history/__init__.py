"""All that a rule may know of one run, and the spectrum log that keeps it."""
