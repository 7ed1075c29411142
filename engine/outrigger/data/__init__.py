"""From shards to batches: sample order, reading, decoding and augmentation."""
