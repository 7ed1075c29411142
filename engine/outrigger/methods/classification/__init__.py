"""Fine-tuning an encoder as an image classifier."""
