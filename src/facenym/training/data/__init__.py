"""Data loading, caching and augmentation for the training recipes."""
