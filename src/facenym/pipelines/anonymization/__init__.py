"""Anonymization of images, videos and live frames."""
