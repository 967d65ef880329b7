"""Stored plans: analyzing media once, editing the result, and rendering it many times."""

import lazy_loader  # type: ignore[import-untyped]

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["edits"])
