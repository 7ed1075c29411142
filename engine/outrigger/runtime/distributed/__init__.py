"""Ranks: their devices, collectives and failures."""
