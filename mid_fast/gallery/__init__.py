"""The index of images and tracks, its sources, and exact search."""
