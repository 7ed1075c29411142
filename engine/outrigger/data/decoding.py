"""Encoded images to pixels."""

from outrigger_data.images import decode

__all__ = ["decode"]
