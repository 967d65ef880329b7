"""Attacks on the watermark, on ownership and on the generators. Each protocol's module has a `run_audit`."""
