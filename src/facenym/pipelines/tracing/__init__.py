"""Tracing watermarked faces to their releases."""
