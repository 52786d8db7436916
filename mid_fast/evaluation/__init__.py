"""Evaluation protocols, scores, thresholds and re-ranking."""
