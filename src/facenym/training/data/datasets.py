"""The training data sets, with five landmarks per face from a teacher detector. See docs/training.md."""

import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from scipy.io import loadmat

from facenym.analysis.detector import Detector
from facenym.atomic import atomic_write_bytes
from facenym.errors import UsageError
from facenym.evaluation.metrics.demographics import read_labels
from facenym.geometry import compute_iou
from facenym.models.registry import STEERING_RECOGNIZER, Model
from facenym.types import Array, Image

log = logging.getLogger(__name__)

_DETECTION_SIZE_PX = {
    "celeba": 160,
    "fairface": 128,
    "utkface": 96,
    "cfp": 128,
    "synthetic": 192,
    "sharp": 192,
    "masks": 128,
    "wider": 1024,
}
_MIN_MATCH_IOU = 0.5


@dataclass(frozen=True)
class Photo:
    """An image file and its face labels."""

    path: Path
    faces: Array
    """(N, 14): xyxy and five landmarks, which are NaN where unknown. In a portrait, the main face is first."""

    @property
    def points(self) -> Array:
        """The (5, 2) landmarks of the main face, in pixels."""
        return self.faces[0, 4:].reshape(5, 2)


def read_rgb(path: Path) -> Image:
    """Return the image at `path` as (H, W, 3) RGB uint8."""
    return cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB)


@dataclass(frozen=True)
class Corpus:
    """The data sets under `data_directory`, with labels from `labeler` cached in `work_directory`."""

    data_directory: Path
    work_directory: Path
    labeler: Model
    embedding_space: str = STEERING_RECOGNIZER
    """The recognizer whose embeddings the samplers are fitted to."""

    def load_photos(self, name: str) -> list[Photo]:
        """Return the photos of data set `name` that contain a face. Labels are computed once and cached."""
        cache = self.work_directory / f"{name}.json"
        if not cache.exists():
            atomic_write_bytes(cache, json.dumps(self._label_dataset(name)).encode())
        labels = json.loads(cache.read_text())
        return [
            Photo(self.data_directory / name / file, np.array(faces, np.float32))
            for file, faces in labels.items()
            if faces
        ]

    def load_traits(self) -> dict[Path, tuple[float, float, int]]:
        """Return (feminine, age, group) by path, from FairFace's and UTKFace's own labels. An unknown group is -1."""
        traits = {
            self.data_directory / "fairface" / file: (labels.feminine, labels.age, int(labels.groups.argmax()))
            for file, labels in read_labels(self.data_directory / "fairface/fairface_label_train.csv").items()
        }
        for path in (self.data_directory / "utkface").glob("*.jpg"):
            years, sex, *_ = path.name.split("_")
            traits[path] = float(sex == "1"), float(years), -1
        return traits

    def _label_dataset(self, name: str) -> dict[str, list[list[float]]]:
        directory = self.data_directory / name
        paths = sorted(
            Path(parent, file)
            for parent, _, files in os.walk(directory, followlinks=True)
            for file in files
            if file.lower().endswith((".jpg", ".jpeg", ".png"))
        )
        if not paths:
            raise UsageError(f"{directory}: no images found; docs/training.md gives the data directory's layout")
        log.info("labeling %d images of %s", len(paths), name)
        teacher = Detector(self.labeler)
        true_boxes = read_wider_boxes(directory / "wider_face_train.mat") if name == "wider" else None
        labels = {}
        for path in paths:
            image = cv2.imread(str(path))
            if image is None:
                log.warning("%s: cannot be decoded as an image; skipped", path)
                continue
            faces = _detect_faces(teacher, image, _DETECTION_SIZE_PX[name])
            faces = (
                _sort_main_first(faces, image.shape)
                if true_boxes is None
                else _add_points(true_boxes[path.stem], faces)
            )
            labels[str(path.relative_to(directory))] = faces.astype(float).round(1).tolist()
        return labels


def _detect_faces(teacher: Detector, bgr: Array, size_px: int) -> Array:
    scale = size_px / max(bgr.shape[:2])
    resized = cv2.resize(
        bgr, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA if scale < 0.5 else cv2.INTER_LINEAR
    )
    faces = teacher(cv2.cvtColor(resized, cv2.COLOR_BGR2RGB))
    return np.array([[*face.xyxy, *face.points.ravel()] for face in faces]).reshape(-1, 14) / scale


def _sort_main_first(faces: Array, shape: tuple[int, ...]) -> Array:
    center_distance = np.linalg.norm(faces[:, 8:10] - np.array(shape[1::-1]) / 2, axis=1)
    return faces[np.argsort(center_distance - (faces[:, 3] - faces[:, 1]))]


def read_wider_boxes(path: Path) -> dict[str, Array]:
    """Return the (N, 4) xyxy boxes of each file stem in the WIDER FACE annotation file at `path`."""
    table = loadmat(path)
    boxes = {}
    for files, event in zip(table["file_list"][:, 0], table["face_bbx_list"][:, 0], strict=True):
        for file, xywh in zip(files[:, 0], event[:, 0], strict=True):
            boxes[str(file[0])] = np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:].astype(float)])
    return boxes


def _add_points(boxes: Array, detections: Array) -> Array:
    faces = np.hstack([boxes, np.full((len(boxes), 10), np.nan)])
    for face in detections:
        ious = compute_iou(face[:4], boxes)
        if ious.max(initial=0) > _MIN_MATCH_IOU:
            faces[ious.argmax(), 4:] = face[4:]
    return faces
