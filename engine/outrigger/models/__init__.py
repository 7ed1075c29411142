"""Encoders, heads, and the reading of weights from outside."""
