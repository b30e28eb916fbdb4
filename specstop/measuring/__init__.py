"""Scoring checkpoints and their means, and the search for the best with few scores."""
