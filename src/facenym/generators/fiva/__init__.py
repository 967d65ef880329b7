"""FIVA's generator."""
