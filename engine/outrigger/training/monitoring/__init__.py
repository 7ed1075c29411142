"""Monitoring a run: metrics, curves, collapse and the kNN score."""
