"""Evaluation of anonymized images, from facenym or another tool. Requires the extra `evaluate`."""
