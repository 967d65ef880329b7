"""Verification of ownership claims, and detection of synthetic faces."""
