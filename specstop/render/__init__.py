"""Results as terminal text, JSON, CSV, figures and HTML."""
