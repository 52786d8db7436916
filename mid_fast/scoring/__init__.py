"""From features to scores: protocols, metrics, thresholds and re-ranking."""
