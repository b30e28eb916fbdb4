"""One module for each result, for the terminal, files and notebooks alike.

Each has `notices`, `lines`, `document` (JSON) and `rows` (CSV). That of a result which a notebook
shows also has `summary` and `figure`.
"""
