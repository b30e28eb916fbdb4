"""One file for each result: its text, JSON, rows and figure."""
