"""Inference with a fine-tuned model: from files, folders or shards to a CSV file or masks."""
