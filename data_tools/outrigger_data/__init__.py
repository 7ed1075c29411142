"""From sources to WebDataset shards, and the index that describes them."""
