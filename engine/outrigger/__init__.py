"""Pretrain image encoders without labels, on DeepSpeed, from WebDataset shards."""
