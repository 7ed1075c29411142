"""Fine-tuning an encoder for semantic segmentation."""
