"""Pretrain image encoders without labels, on DeepSpeed, from WebDataset shards."""

from outrigger.api.sharding import shard
from outrigger.cli.main import main

__all__ = ["main", "shard"]
