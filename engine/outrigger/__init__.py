"""Pretrain image encoders without labels, on DeepSpeed, from WebDataset shards.

`main` is the whole public Python API. Every module below this one is internal.
"""

from outrigger.cli.main import main

__all__ = ["main"]
