"""The service's roles and limits."""

from dataclasses import dataclass
from pathlib import Path

from facenym.generators.registry import DEFAULT_GENERATOR, GeneratorName
from facenym.models.registry import DEFAULT_DETECTOR, DEFAULT_RECOGNIZER

ROLES = ["anonymize", "verify", "trace", "enroll", "audit"]
LOCAL_KEY_ID = "review"
"""The key id of the user of `facenym review`."""


@dataclass(frozen=True)
class Settings:
    """The options of `facenym serve`."""

    worker_count: int | None = None
    max_concurrent_requests: int = 64
    max_upload_mb: int = 500
    spool: Path | None = None
    detector: str = DEFAULT_DETECTOR
    recognizer: str = DEFAULT_RECOGNIZER
    generator: GeneratorName = DEFAULT_GENERATOR
    """One more that clients may request, besides those served by default."""
    local_plan: Path | None = None
    """The plan file that `facenym review` serves."""
