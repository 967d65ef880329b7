"""The collusion attack: averaging the watermarks of many releases, to forge or to remove one."""

import cv2
import numpy as np

from facenym.api import Facenym
from facenym.evaluation.releases import WatermarkedImage, anonymize_with_original
from facenym.evaluation.reports.audit_result import TableRows
from facenym.geometry import invert_affine
from facenym.pipelines.anonymization.run import Run
from facenym.types import Array, Image
from facenym.watermark.carrier import compute_frame_transform, extract_luma

COLLUSION_NOTE = (
    "The attacker also has each image without its watermark, and the exact alignment. The mean watermark is scaled to"
    " the amplitude of one, then added to unmarked faces or subtracted from other watermarked faces."
)


def run_collusion_attack(nym: Facenym, run: Run, sources: list[Image], outputs: list[WatermarkedImage]) -> TableRows:
    """Average the watermarks of `outputs`, or of as many releases of `sources[0]`, and attack new ones from `run`."""
    count = len(outputs)
    repeats = [output for _ in range(2 * count) if (output := anonymize_with_original(run, sources[0], "one"))]
    reissued = [
        output for index, source in enumerate(sources) if (output := anonymize_with_original(run, source, str(index)))
    ]
    cases = {"releases of one picture": (repeats[:count], repeats[count:]), "of as many people": (outputs, reissued)}
    rows: TableRows = {}
    for name, (collected, targets) in cases.items():
        patterns = np.array([_extract_pattern(output) for output in collected])
        mean = patterns.mean(0)
        estimate = mean * patterns.std() / mean.std()
        correlations = [np.corrcoef(mean.ravel(), _extract_pattern(target).ravel())[0, 1] for target in targets]
        row = {"averaged": len(collected), "correlation with a fresh mark": float(np.mean(correlations))}
        rows[name] = row = row | {"forged": 0, "erased": 0}
        for target in targets:
            # The other faces of an image have valid watermarks even before the main face has one.
            forged_ids = _trace_ids(nym, _add_pattern(target.unmarked_image, target.mesh, estimate))
            row["forged"] += bool(forged_ids - _trace_ids(nym, target.unmarked_image))
            remaining_ids = _trace_ids(nym, _add_pattern(target.image, target.mesh, -estimate))
            row["erased"] += target.release.id not in remaining_ids
    return rows


def _extract_pattern(output: WatermarkedImage) -> Array:
    to_frame = compute_frame_transform(output.mesh)
    return extract_luma(output.image, to_frame) - extract_luma(output.unmarked_image, to_frame)


def _add_pattern(image: Image, mesh: Array, luma_offsets: Array) -> Image:
    warped = cv2.warpAffine(luma_offsets, invert_affine(compute_frame_transform(mesh)), image.shape[1::-1])
    return cv2.add(image, np.dstack([warped] * 3), dtype=cv2.CV_8U)


def _trace_ids(nym: Facenym, image: Image) -> set[str]:
    return {face.release for face in nym.trace_image(image) if face.release}
