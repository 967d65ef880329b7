"""PyTorch modules that evaluation and training share."""
