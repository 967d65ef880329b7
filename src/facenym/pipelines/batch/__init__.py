"""Runs over many files, in one process or several."""
