"""Blending a rendered face or a cover into an image."""
