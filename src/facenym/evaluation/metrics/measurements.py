"""One pass over a set of images that measures everything the metrics need."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from facenym import landmarks
from facenym.evaluation.metrics.demographics import measure_skin_tone
from facenym.evaluation.metrics.realism import load_dinov2, load_inception
from facenym.evaluation.metrics.recognizers import EvaluationRecognizer
from facenym.evaluation.pipeline_adapter import PipelineAdapter
from facenym.evaluation.study import Study
from facenym.generators.head import HeadModel
from facenym.geometry import align_face, compute_iou
from facenym.models.download import fetch_model
from facenym.models.registry import MODELS
from facenym.types import Array, Image

SIZE_COLUMNS = slice(0, 2)
BOX_COLUMNS = slice(2, 6)
_KEYPOINT_COLUMNS = slice(6, 16)
_EXPRESSION_VERTICES = sorted(
    {index for upper, lower in landmarks.OPENINGS for index in upper + lower} | {*landmarks.BROW_TOPS, landmarks.CHIN}
)
_BATCH_SIZE = 16
_MIN_SOURCE_IOU = 0.3
_MIN_PORTRAIT_FACE_FRACTION = 1 / 3


@dataclass(frozen=True)
class Measurements:
    """Arrays with one row per image, which is NaN where the measurement failed."""

    embeddings: dict[str, Array]
    """By recognizer name."""
    features: dict[str, Array]
    """By the name of their Frechet distance."""
    detected: Array
    """1 or 0, or NaN if there is no image."""
    locations: Array
    """The image's width and height, the face's xyxy box, and its five keypoints, in pixels."""
    angles: Array
    """Pitch, roll and yaw in degrees."""
    expressions: Array
    traits: Array
    skin_tones: Array

    def select(self, indices: Array) -> Measurements:
        """Return the rows at `indices`."""
        embeddings, features, *arrays = vars(self).values()
        embeddings, features = ({name: rows[indices] for name, rows in x.items()} for x in (embeddings, features))
        return Measurements(embeddings, features, *(rows[indices] for rows in arrays))


def _stack_rows(rows: dict[int, Array], row_count: int) -> Array:
    table = np.full((row_count, *np.shape(next(iter(rows.values()), [0]))), np.nan, np.float32)
    for index, row in rows.items():
        table[index] = row
    return table


class FaceMeasurer:
    """Measures the main face of each image, with the recognizers and feature extractors of `study`."""

    def __init__(self, pipeline: PipelineAdapter, study: Study):
        self._pipeline, self._head = pipeline, HeadModel.load(fetch_model(MODELS["head-1"]))
        self.recognizers = [EvaluationRecognizer(spec) for spec in study.recognisers]
        for index, recognizer in enumerate(self.recognizers):
            if recognizer.name in [earlier.name for earlier in self.recognizers[:index]]:
                recognizer.name += f"-{index + 1}"
        self._extractors = {"fd_dinov2": load_dinov2()} if study.realism else {}
        if study.inception is not None:
            self._extractors["fid"] = load_inception(Path(study.inception))

    def __call__(
        self, images: Iterable[Image | None], count: int, locations: Array | None = None, with_features: bool = True
    ) -> Measurements:
        """Measure `count` `images`. Without `with_features`, skip the features for Frechet distances.

        `locations` are those of the source images. An image of its source's size in which no face is detected is
        measured at the source's keypoints.
        """
        columns: dict[str, dict[int, Array]] = defaultdict(dict)
        batch: dict[int, Image] = {}
        extractors = self._extractors if with_features else {}
        for index, image in enumerate(images):
            if image is not None:
                row, face_crop = self._measure_image(image, None if locations is None else locations[index])
                for name, value in row.items():
                    columns[name][index] = value
                if face_crop is not None:
                    batch[index] = face_crop
            if batch and (len(batch) == _BATCH_SIZE or index == count - 1):
                for name, extract_features in extractors.items():
                    columns[name] |= zip(batch, extract_features([*batch.values()]), strict=True)
                batch = {}
        return Measurements(
            {x.name: _stack_rows(columns[f"embedding {x.name}"], count) for x in self.recognizers},
            {name: _stack_rows(columns[name], count) for name in extractors},
            _stack_rows(columns["detected"], count).ravel(),
            *(_stack_rows(columns[name], count) for name in ("location", "angles", "expression", "traits", "tone")),
        )

    def _measure_image(self, image: Image, location: Array | None) -> tuple[dict[str, Array], Image | None]:
        faces, keypoints, size_wh = self._pipeline.detect_faces(image), None, image.shape[1::-1]
        if location is not None and (location[SIZE_COLUMNS] == size_wh).all():
            keypoints, box = location[_KEYPOINT_COLUMNS].reshape(5, 2), location[BOX_COLUMNS]
            # One large face at another position is a portrait that has its source's size by coincidence.
            if not (len(faces) == 1 and faces[0].detection.size > _MIN_PORTRAIT_FACE_FRACTION * len(image)):
                faces = [face for face in faces if compute_iou(box, face.detection.xyxy[None])[0] > _MIN_SOURCE_IOU]
        row = {"detected": np.array(bool(faces))}
        if faces:
            keypoints = faces[0].detection.points
            row["location"] = np.array([*size_wh, *faces[0].detection.xyxy, *keypoints.ravel()])
            if faces[0].surface is not None:
                row |= self._measure_pose(faces[0].mesh)
        if keypoints is None:
            return row, None
        face_crop = align_face(image, keypoints)
        row |= {f"embedding {recognizer.name}": recognizer(image, keypoints) for recognizer in self.recognizers}
        row["traits"] = self._pipeline.estimate_traits(image, keypoints).to_row()
        return row | {"tone": np.array(measure_skin_tone(face_crop))}, face_crop

    def _measure_pose(self, mesh: Array) -> dict[str, Array]:
        """The expression is the offset of eyelids, brows, lips and chin from neutral, without the person's shape."""
        pose = self._head.estimate_pose(mesh)
        pitch, yaw, roll = cv2.RQDecomp3x3(pose.rotation.T)[0]
        offsets = (
            pose.to_head_space(self._head.replace_shape(mesh, pose, np.zeros((landmarks.SURFACE_POINT_COUNT, 3))))
            - self._head.mean
        )
        return {"angles": np.array([pitch, roll, yaw]), "expression": offsets[_EXPRESSION_VERTICES, :2].ravel()}
