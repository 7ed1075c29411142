"""Evaluating a frozen encoder: kNN, linear probes, segmentation, embeddings and heat maps."""
