"""Training images for the detector: rotated crops of real scenes, with portraits pasted in."""

import cv2
import numpy as np

from facenym.geometry import compute_iou, crop_image, get_scale, get_window_matrix, transform_points
from facenym.training.data.datasets import Corpus, Photo, read_rgb
from facenym.training.data.image_augmentation import blur_or_add_noise, degrade_image, sample_angle, sample_log_uniform
from facenym.types import Array, Image

SCENE_SIZE_PX = 224
_DATASET_PROBABILITIES = {"celeba": 0.4, "fairface": 0.33, "cfp": 0.2, "utkface": 0.04, "synthetic": 0.03}
_CROWD_HEAD_COUNT = 16_000
_CROWD_HEAD_PX = 72
_CROWD_HEAD_RADII = np.hypot(*(np.mgrid[:_CROWD_HEAD_PX, :_CROWD_HEAD_PX] / (_CROWD_HEAD_PX / 2) - 1))
_CROWD_HEAD_MATTE = ((1 - _CROWD_HEAD_RADII) * 6).clip(0, 1)
VIEW_SIZE_PX = 160
VIEW_CONTEXT = 4
"""The side length of a view, in face sizes."""
_FLIPPED_LABEL_ORDER = [2, 1, 0, 3, 6, 7, 4, 5, 8, 9, 12, 13, 10, 11]
_MIN_VIEW_FACE_PX = 11
_OCCLUSION_PROBABILITY = 0.18
_MAX_LANDMARK_UPSCALE = 2
_ANGLE_STD = 0.12
_SCENE_ROTATION_PROBABILITY = 0.04
_PORTRAIT_ROTATION_PROBABILITY = 0.3
_PORTRAIT_COUNT_PROBABILITIES = [0.55, 0.37, 0.08]
_VIEWS_PROBABILITY = 0.6
_CROWD_PROBABILITY = 0.4
_FACE_CENTERED_PROBABILITY = 0.4
_MAX_VISIBLE_COVERAGE = 0.25
_MIN_HIDDEN_COVERAGE = 0.85
_FACE_CROP_SCALE_RANGE = (0.22, 2.5)
_FACE_OFFSET_RANGE = (-0.45, 0.45)
_BACKGROUND_SCALE_RANGE = (0.22, 1.3)
_CROP_CENTER_RANGE = (0.1, 0.9)
_BORDER_MARGIN_FRACTION = 0.45
_PORTRAIT_OFFSET_RANGE = (-0.47, 0.47)
_PASTED_CONTEXT_RANGE = (1.8, 3.2)
_PASTED_DEGRADATION = 0.6
_NEGATIVE_SCALE_RANGE = (0.7, 4)
_OCCLUDER_AXIS_RANGES = ([0.2, 0.1], [0.5, 0.3])
_HEAD_CROP_BOX_HEIGHTS = 1.7


class PortraitSampler:
    """Samples portraits from several data sets of `corpus`."""

    def __init__(self, corpus: Corpus):
        self._datasets = [corpus.load_photos(name) for name in _DATASET_PROBABILITIES]

    def sample(self, rng: np.random.Generator) -> Photo:
        """Return a random portrait."""
        photos = self._datasets[rng.choice(len(self._datasets), p=list(_DATASET_PROBABILITIES.values()))]
        return photos[rng.integers(len(photos))]


def crop_face_views(image: Image, faces: Array) -> list[tuple[Image, Array]]:
    """Return a crop around each of `faces` (N, 14) in `image`, with the labels in that crop, its own face first."""
    face_views = []
    for index in np.flatnonzero(faces[:, 3] - faces[:, 1] >= _MIN_VIEW_FACE_PX):
        box = faces[index, :4]
        matrix = get_window_matrix((box[:2] + box[2:]) / 2, VIEW_CONTEXT * (box[2:] - box[:2]).max(), 0, VIEW_SIZE_PX)
        face_views.append(
            (crop_image(image, matrix, VIEW_SIZE_PX), transform_faces(np.roll(faces, -index, 0), matrix, VIEW_SIZE_PX))
        )
    return face_views


class SceneSampler:
    """Samples augmented detector training images from `corpus`."""

    def __init__(self, corpus: Corpus):
        self._scenes = [(read_rgb(photo.path), photo.faces) for photo in corpus.load_photos("wider")]
        self._views = [view for scene in self._scenes for view in crop_face_views(*scene)]
        self._portraits = PortraitSampler(corpus)
        rng = np.random.default_rng(0)
        self._crowd_heads = [_crop_head(self._portraits.sample(rng)) for _ in range(_CROWD_HEAD_COUNT)]

    def sample(self, rng: np.random.Generator) -> tuple[Image, Array]:
        """Return a (224, 224, 3) image and its faces as (N, 14): xyxy and five landmarks."""
        image, faces = self._crop_scene(rng)
        for _ in range(rng.integers(4)):
            self._paste_negative(image, faces, rng)
        for _ in range(rng.choice(3, p=_PORTRAIT_COUNT_PROBABILITIES)):
            faces = self._paste_portrait(image, faces, rng)
        for _ in range(rng.integers(8) if rng.random() < _VIEWS_PROBABILITY else 0):
            faces = self._paste_view(image, faces, rng)
        for _ in range(rng.integers(7) if rng.random() < _CROWD_PROBABILITY else 0):
            faces = self._paste_crowd_head(image, faces, rng)
        for face in faces:
            if rng.random() < _OCCLUSION_PROBABILITY:
                self._occlude(image, face, rng)
        if rng.random() < 0.5:
            image, faces = flip_labeled_image(image, faces)
        return degrade_image(blur_or_add_noise(image, rng), rng), faces

    def _crop_scene(self, rng: np.random.Generator) -> tuple[Image, Array]:
        image, faces = self._scenes[rng.integers(len(self._scenes))]
        if rng.random() < _FACE_CENTERED_PROBABILITY:
            face = faces[rng.integers(len(faces))]
            scale = np.clip(sample_log_uniform(rng, 12, 150) / max(face[3] - face[1], 1), *_FACE_CROP_SCALE_RANGE)
            center = (face[:2] + face[2:4]) / 2 + rng.uniform(*_FACE_OFFSET_RANGE, 2) * SCENE_SIZE_PX / scale
        else:
            scale, center = (
                sample_log_uniform(rng, *_BACKGROUND_SCALE_RANGE),
                rng.uniform(*_CROP_CENTER_RANGE, 2) * image.shape[1::-1],
            )
        half_wh = np.array(image.shape[1::-1]) / 2
        max_offset = (half_wh - _BORDER_MARGIN_FRACTION * SCENE_SIZE_PX / scale).clip(0)
        center = center.clip(half_wh - max_offset, half_wh + max_offset)
        matrix = get_window_matrix(
            center, SCENE_SIZE_PX / scale, sample_angle(rng, _SCENE_ROTATION_PROBABILITY, _ANGLE_STD), SCENE_SIZE_PX
        )
        return crop_image(image, matrix, SCENE_SIZE_PX), transform_faces(faces, matrix)

    def _paste_portrait(self, image: Image, faces: Array, rng: np.random.Generator) -> Array:
        photo = self._portraits.sample(rng)
        main = photo.faces[0]
        scale = sample_log_uniform(rng, 32, 220) / (main[3] - main[1])
        center = (main[:2] + main[2:4]) / 2 + rng.uniform(*_PORTRAIT_OFFSET_RANGE, 2) * SCENE_SIZE_PX / scale
        matrix = get_window_matrix(
            center, SCENE_SIZE_PX / scale, sample_angle(rng, _PORTRAIT_ROTATION_PROBABILITY, _ANGLE_STD), SCENE_SIZE_PX
        )
        pasted = crop_image(cv2.cvtColor(read_rgb(photo.path), cv2.COLOR_RGB2RGBA), matrix, SCENE_SIZE_PX)
        mask = cv2.compare(pasted[..., 3], 254, cv2.CMP_GT)
        # Skip a portrait that partly covers a face, because that face's label would be ambiguous.
        coverage = np.array([_compute_coverage(mask, face) for face in faces])
        if ((coverage > _MAX_VISIBLE_COVERAGE) & (coverage < _MIN_HIDDEN_COVERAGE)).any():
            return faces
        cv2.copyTo(cv2.cvtColor(pasted, cv2.COLOR_RGBA2RGB), mask, image)
        return np.vstack([faces[coverage < 0.5], transform_faces(photo.faces, matrix)])

    def _paste_view(self, image: Image, faces: Array, rng: np.random.Generator) -> Array:
        """Paste a downscaled face from another scene, with its context, and return the updated labels."""
        view, source_faces = self._views[rng.integers(len(self._views))]
        size, context = sample_log_uniform(rng, 12, 40), rng.uniform(*_PASTED_CONTEXT_RANGE)
        size_px = int(size * context)
        x, y = rng.integers(SCENE_SIZE_PX - size_px, size=2)
        if compute_iou(np.array([x, y, x + size_px, y + size_px]), faces[:, :4]).any():
            return faces
        center = VIEW_SIZE_PX / 2 + rng.uniform([-6, 0], [6, 14])
        matrix = get_window_matrix(
            center,
            context * VIEW_SIZE_PX / VIEW_CONTEXT,
            sample_angle(rng, _SCENE_ROTATION_PROBABILITY, _ANGLE_STD),
            size_px,
        )
        patch, source_faces = crop_image(view, matrix, size_px), transform_faces(source_faces, matrix, size_px)
        if rng.random() < 0.5:
            patch, source_faces = flip_labeled_image(patch, source_faces)
        image[y : y + size_px, x : x + size_px] = degrade_image(patch, rng, _PASTED_DEGRADATION)
        centers = (source_faces[:, :2] + source_faces[:, 2:4]) / 2
        return np.vstack([faces, source_faces[((centers > 0) & (centers < size_px)).all(1)] + np.tile([x, y], 7)])

    def _paste_crowd_head(self, image: Image, faces: Array, rng: np.random.Generator) -> Array:
        """Blend in a small head to simulate a crowd, and return the updated labels."""
        rgba, face = self._crowd_heads[rng.integers(len(self._crowd_heads))]
        size_px = int(sample_log_uniform(rng, 22, _CROWD_HEAD_PX + 20))
        x, y = rng.integers(SCENE_SIZE_PX - size_px, size=2)
        inner_box = np.array([x, y, x + size_px, y + size_px]) + size_px / 6 * np.array([1, 1, -1, -1])
        if compute_iou(inner_box, faces[:, :4]).any():
            return faces
        rgba = cv2.resize(rgba, (size_px, size_px), interpolation=cv2.INTER_AREA)
        alpha, background = rgba[..., 3].astype(np.float32) / 255, image[y : y + size_px, x : x + size_px]
        background[:] = cv2.blendLinear(
            degrade_image(cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB), rng), background, alpha, 1 - alpha
        )
        return np.vstack([faces, (face + 0.5) * size_px / _CROWD_HEAD_PX - 0.5 + np.tile([x, y], 7)])

    def _paste_negative(self, image: Image, faces: Array, rng: np.random.Generator) -> None:
        """Paste a patch with no face, so that a pasted edge does not predict a face."""
        scene, source_faces = self._scenes[rng.integers(len(self._scenes))]
        size_px = int(sample_log_uniform(rng, 20, 120))
        matrix = get_window_matrix(
            rng.uniform(*_CROP_CENTER_RANGE, 2) * scene.shape[1::-1],
            size_px * sample_log_uniform(rng, *_NEGATIVE_SCALE_RANGE),
            0,
            size_px,
        )
        x, y = rng.integers(SCENE_SIZE_PX - size_px, size=2)
        covers_face = compute_iou(np.array([x, y, x + size_px, y + size_px]), faces[:, :4]).any()
        source_boxes = transform_faces(source_faces, matrix)[:, :4]
        if not covers_face and not compute_iou(np.array([0, 0, size_px, size_px]), source_boxes).any():
            image[y : y + size_px, x : x + size_px] = crop_image(scene, matrix, size_px)

    def _occlude(self, image: Image, face: Array, rng: np.random.Generator) -> None:
        size = face[2:4] - face[:2]
        center, axes = face[:2] + rng.uniform(0, 1, 2) * size, rng.uniform(*_OCCLUDER_AXIS_RANGES) * size.min()
        mask = np.zeros((SCENE_SIZE_PX, SCENE_SIZE_PX), np.uint8)
        cv2.ellipse(mask, (tuple(center.tolist()), tuple((2 * axes).tolist()), rng.uniform(0, 180)), 255, -1)
        scene = self._scenes[rng.integers(len(self._scenes))][0]
        cv2.copyTo(cv2.resize(scene[-64:, -64:], (SCENE_SIZE_PX, SCENE_SIZE_PX)), mask, image)


def _crop_head(photo: Photo) -> tuple[Array, Array]:
    """Return the main head of `photo` as RGBA with a soft circular matte, and its label."""
    main = photo.faces[:1]
    matrix = get_window_matrix(
        (main[0, :2] + main[0, 2:4]) / 2, _HEAD_CROP_BOX_HEIGHTS * (main[0, 3] - main[0, 1]), 0, _CROWD_HEAD_PX
    )
    rgba = crop_image(cv2.cvtColor(read_rgb(photo.path), cv2.COLOR_RGB2RGBA), matrix, _CROWD_HEAD_PX)
    rgba[..., 3] = cv2.GaussianBlur(cv2.erode(rgba[..., 3], np.ones((5, 5), np.uint8)), (5, 5), 0) * _CROWD_HEAD_MATTE
    return rgba, transform_points(matrix, main.reshape(7, 2)).ravel()


def flip_labeled_image(image: Image, faces: Array) -> tuple[Image, Array]:
    """Return `image` and its labels `faces` (N, 14), flipped horizontally."""
    flipped = faces[:, _FLIPPED_LABEL_ORDER] * np.tile([-1, 1], 7) + np.tile([image.shape[1] - 1, 0], 7)
    return cv2.flip(image, 1), flipped


def _compute_coverage(mask: Array, face: Array) -> float:
    x0, y0, x1, y1 = face[:4].clip(0, SCENE_SIZE_PX).astype(int)
    return float(mask[y0:y1, x0:x1].mean()) / 255 if x1 > x0 and y1 > y0 else 0.0


def transform_faces(faces: Array, matrix: Array, size_px: int = SCENE_SIZE_PX, keep_points: bool = False) -> Array:
    """Return `faces` (N, 14) transformed by `matrix`, without those outside a crop of `size_px`.

    A rotated box bounds the face's ellipse. Magnified landmarks become NaN unless `keep_points` is true.
    """
    center = transform_points(matrix, (faces[:, :2] + faces[:, 2:4]) / 2)
    half = np.sqrt(((faces[:, 2:4] - faces[:, :2]) / 2) ** 2 @ (matrix[:, :2] ** 2).T)
    points = transform_points(matrix, faces[:, 4:].reshape(-1, 5, 2)).reshape(-1, 10)
    if get_scale(matrix) > _MAX_LANDMARK_UPSCALE and not keep_points:
        points[:] = np.nan  # upscaling magnifies the teacher's landmark errors
    is_visible = ((center + half > 0) & (center - half < size_px) & (half > 0.5)).all(1)
    return np.hstack([center - half, center + half, points])[is_visible]
