"""Detecting the faces that facenym rendered, without a key."""

from collections.abc import Iterator
from pathlib import Path

from facenym.analysis.analyzer import FaceAnalyzer
from facenym.analysis.face import detect_faces
from facenym.analysis.synthetic_score import MIN_SYNTHETIC_SCORE, SyntheticFaceScorer
from facenym.errors import InputError
from facenym.media.formats import is_video
from facenym.media.paths import Paths, as_paths
from facenym.models.registry import DEFAULT_DETECTOR
from facenym.pipelines.batch.runner import analyze_files, analyze_pages
from facenym.pipelines.results import FaceResult, FileProgressCallback, FileResult
from facenym.types import Image


def detect(
    inputs: Paths, detector: str = DEFAULT_DETECTOR, progress: FileProgressCallback | None = None
) -> list[FileResult]:
    """Classify each face in the photos `inputs` as `looks_drawn`, or `no_sign`, which does not prove it real."""
    analyzer = FaceAnalyzer(detector)
    scorer = SyntheticFaceScorer(analyzer)

    def score_faces(image: Image) -> Iterator[FaceResult]:
        for face in detect_faces(analyzer, image):
            if face.cover_reason:
                yield FaceResult(face.box, "no_sign", reason=face.cover_reason)
            else:
                score = scorer(face.image, face.points)
                yield FaceResult(face.box, "looks_drawn" if score >= MIN_SYNTHETIC_SCORE else "no_sign", score=score)

    def score_file(file: Path) -> tuple[FaceResult, ...]:
        if is_video(file):
            raise InputError("`detect` takes photos only")
        return analyze_pages(file, score_faces)

    return analyze_files(as_paths(inputs), score_file, progress)
