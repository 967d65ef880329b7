"""facenym gives a face a pseudonym: a synthetic face that stays the same, and that the key's holder can trace."""

import os

import lazy_loader

# ONNX Runtime starts its usage reports as it is imported, before any call could stop them.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# The public names are in __init__.pyi. Their imports take most of a second, which `facenym --help` must not spend.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
