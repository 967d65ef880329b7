"""Releases for the audits: anonymized images with and without their watermark, and decoys that fill a vault."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from facenym.errors import InputError
from facenym.pipelines.anonymization.run import Run
from facenym.types import Array, Image
from facenym.vault.encrypted_database import generate_id, get_utc_now
from facenym.vault.records import Release
from facenym.vault.store import Vault
from facenym.watermark.signatures import BIT_COUNT, CODEBOOK_COUNT

DECOY_BATCH_SIZE = 10_000


@dataclass(frozen=True)
class WatermarkedImage:
    """An anonymized image before and after its main face is watermarked, with that face's mesh and release."""

    unmarked_image: Image
    image: Image
    mesh: Array
    release: Release


def anonymize_with_original(run: Run, image: Image, name: str) -> WatermarkedImage | None:
    """Anonymize `image`, whose main face is `name`. Return None if that face is not detected or not replaced."""
    try:
        plan, frame = run.planner.plan_image(image, name)
    except InputError:
        return None
    run.vault.releases.add_releases(plan.releases)
    rendered = (renderer := run.create_renderer()).draw_faces(image, frame, plan)
    if 0 not in rendered.replacements:
        return None
    return WatermarkedImage(
        rendered.image.copy(), renderer.finish_frame(rendered, frame).image, *rendered.replacements[0]
    )


def add_decoy_releases(vault: Vault, identity_id: str, count: int) -> Iterator[None]:
    """Record `count` releases of `identity_id` with random signatures, and yield after each batch."""
    rng, byte_limits = np.random.default_rng(0), [CODEBOOK_COUNT, *[256] * (BIT_COUNT // 8)]
    for start in range(0, count, DECOY_BATCH_SIZE):
        rows = rng.integers(byte_limits, size=(min(count - start, DECOY_BATCH_SIZE), len(byte_limits))).astype(np.uint8)
        vault.releases.add_releases(
            [Release(generate_id(), identity_id, None, None, row.tobytes(), get_utc_now(), "mesh") for row in rows]
        )
        yield
