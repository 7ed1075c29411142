"""Pretrain image encoders without labels, on DeepSpeed, from WebDataset shards.

The public Python API is `main` and `outrigger.plugin`. Every other module is internal.
"""

from outrigger.cli.main import main

__all__ = ["main"]
