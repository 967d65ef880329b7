"""Small shape-normalized faces and heads, with the measured non-identity attributes of each photo."""

from typing import Any

import cv2
import numpy as np

from facenym import landmarks
from facenym.generators.head import BACKGROUND_LEVEL, FACE_BOX, SMALL_TEXTURE_SIZE_PX, HeadModel
from facenym.generators.mesh.unwrap import snap_outline_to_hull, unwrap_face
from facenym.training.data.cache import decode_image, load_or_build, unpack_images
from facenym.training.data.crops import load_crops
from facenym.training.data.datasets import Corpus
from facenym.training.data.heads import load_heads
from facenym.training.data.meshes import measure_mouth_gap
from facenym.types import Array, Image

SYMMETRIC_ATTRIBUTES = [
    "smile",
    "mouth_gap",
    "pitch",
    "eye_opening",
    "gaze_y",
    "sharpness",
    "contrast",
    "glasses",
    "bangs",
    "darkness",
]
ANTISYMMETRIC_ATTRIBUTES = ["yaw", "gaze_x", "side_light"]
"""These change sign under a horizontal flip."""
ATTRIBUTES = SYMMETRIC_ATTRIBUTES + ANTISYMMETRIC_ATTRIBUTES
"""Properties of a photo that must be independent of identity."""
MAX_CLOSED_MOUTH_GAP = 0.04
"""Below this lip gap, in face widths, the mouth of a shape-normalized face is only a stretched line."""
_TEETH_MOUTH_GAP = 0.068
_TEETH_MOUTH_GAP_TOLERANCE = 0.018
_NOSE_BRIDGE_VERTEX = 168
_BLUR_SIGMAS_PX = (0.8, 2)
_MIN_SHADE = 0.15
_FRAME_EDGE_OFFSET = 0.02
_LENS_EDGE_OFFSET = 0.03
_MATTE_OFFSET = 0.15


def shows_teeth(gap: Array) -> Array:
    """Return where the lip `gap`, in face widths, is that of a smile with visible teeth."""
    return np.abs(gap - _TEETH_MOUTH_GAP) < _TEETH_MOUTH_GAP_TOLERANCE


class _AttributeEstimator:
    def __init__(self, head: HeadModel):
        self._head = head
        self._cheeks, self._left_cheek, self._right_cheek, self._forehead, self._inner_face, self._interior = (
            head.draw_region_mask(contour, SMALL_TEXTURE_SIZE_PX)[FACE_BOX]
            for contour in (
                [117, 187, 205, 5, 425, 411, 346, 195],
                [116, 213, 206, 100],
                [345, 433, 426, 329],
                [54, 103, 67, 109, 10, 338, 297, 332, 284, 333, 299, 9, 69, 104],
                [70, 300, 291, 17, 61],
                [21, 10, 251, 365, 152, 136],
            )
        )
        self._exterior = (
            cv2.erode(head.draw_region_mask(landmarks.OVAL, SMALL_TEXTURE_SIZE_PX)[FACE_BOX], np.ones((5, 5), np.uint8))
            == 0
        )
        self._x, self._y = (head.uv[_NOSE_BRIDGE_VERTEX] * SMALL_TEXTURE_SIZE_PX).astype(int) - [
            FACE_BOX[1].start,
            FACE_BOX[0].start,
        ]

    def __call__(self, face: Image, mesh: Array) -> dict[str, Any]:
        head, pose = self._head, self._head.estimate_pose(mesh)
        canonical, gray = (
            pose.to_head_space(mesh),
            cv2.log(cv2.cvtColor(face, cv2.COLOR_RGB2GRAY).astype(np.float32) + 20),
        )
        gray[self._exterior] = cv2.mean(gray, self._cheeks)[0]
        corners = [landmarks.UPPER_LIDS[0][0], landmarks.UPPER_LIDS[1][-1]]
        gaze = (canonical[landmarks.IRISES] - canonical[corners]).mean(0)
        skin_color = np.array(cv2.mean(face, self._cheeks)[:3])
        blurred, more_blurred = (cv2.GaussianBlur(gray, (0, 0), sigma) for sigma in _BLUR_SIGMAS_PX)
        fine, middle = (
            cv2.meanStdDev(x, mask=self._inner_face)[1].item() + 1e-4 for x in (gray - blurred, blurred - more_blurred)
        )
        gradients = np.abs(gray[1:] - gray[:-1])
        x, y = self._x, self._y
        rims = gradients[y + 6 : y + 17, x - 23 : x + 23][:, np.r_[:13, -13:0]].max(0).mean()
        bridge = np.abs(np.diff(gray[y - 6 : y + 7, x - 3 : x + 3].mean(1))).max()
        shade = (cv2.mean(gray, self._cheeks)[0] - gray - _MIN_SHADE).clip(0)
        values = {
            "smile": head.measure_smile(mesh, pose),
            "mouth_gap": measure_mouth_gap(canonical),
            "pitch": pose.rotation[1, 2],
            "eye_opening": (canonical[landmarks.LOWER_LIDS] - canonical[landmarks.UPPER_LIDS])[:, 4, 1].min(),
            "gaze_y": gaze[1],
            "sharpness": np.log(fine / middle),
            "contrast": np.log(cv2.meanStdDev(more_blurred, mask=self._interior)[1].item() + 1e-3),
            "glasses": np.log(
                (bridge + _FRAME_EDGE_OFFSET) * (rims + _FRAME_EDGE_OFFSET) / (middle + _LENS_EDGE_OFFSET)
            ),
            "bangs": cv2.mean(shade, self._forehead)[0] ** 0.5,
            "darkness": -np.log(skin_color[0] + 5),
            "yaw": pose.rotation[0, 2],
            "gaze_x": gaze[0],
            "side_light": cv2.mean(gray, self._left_cheek)[0] - cv2.mean(gray, self._right_cheek)[0],
        }
        return {
            "attributes": [values[name] for name in ATTRIBUTES],
            "skin_colors": skin_color,
            "shapes": head.encode_shape(mesh, pose),
        }


def _stack_columns(rows: list[dict[str, Any]]) -> dict[str, Array]:
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def load_wild_faces(corpus: Corpus, head: HeadModel) -> dict[str, Array]:
    """Return the frontal `faces` of celeba and fairface, with `meshes`, attributes and indices into their crops."""

    def build() -> dict[str, Array]:
        estimator, rows, offset = _AttributeEstimator(head), [], 0
        for name in ("celeba", "fairface"):
            arrays = load_crops(corpus, name)
            crops = unpack_images(arrays, "crops")
            for index, stored in zip(arrays["mesh_indices"], arrays["meshes"], strict=True):
                mesh = stored.astype(float)
                face = unwrap_face(head, decode_image(crops[index]), snap_outline_to_hull(mesh))
                rows.append({"indices": offset + index, "meshes": stored, "faces": face, **estimator(face, mesh)})
            offset += len(crops)
        return _stack_columns(rows)

    return load_or_build(corpus.work_directory / "wild.npz", build)


def replace_background(texture: Image, matte: Array) -> Image:
    """Return `texture` with everything outside `matte` replaced by the uniform background color."""
    alpha = cv2.GaussianBlur(cv2.dilate(matte, np.ones((3, 3), np.uint8)), (0, 0), 1).astype(np.float32) / 255
    alpha = cv2.resize((2 * alpha - _MATTE_OFFSET).clip(0, 1), texture.shape[1::-1])
    return cv2.blendLinear(texture, np.full_like(texture, BACKGROUND_LEVEL), alpha, 1 - alpha)


def load_portraits(corpus: Corpus, head: HeadModel, name: str) -> dict[str, Array]:
    """Return the heads of data set `name` as RGBA `sketches` with attributes, in the order of `load_heads`."""

    def build() -> dict[str, Array]:
        estimator, arrays, rows = _AttributeEstimator(head), load_heads(corpus, head, name), []
        for texture, matte, mesh in zip(
            unpack_images(arrays, "textures"), arrays["mattes"], arrays["meshes"], strict=True
        ):
            small = replace_background(
                cv2.resize(decode_image(texture), matte.shape, interpolation=cv2.INTER_AREA), matte
            )
            rows.append(
                {
                    "sketches": np.dstack([small, matte]),
                    "rolls": head.estimate_pose(mesh).roll,
                    **estimator(small[FACE_BOX], mesh),
                }
            )
        return {**_stack_columns(rows), "has_plain_background": arrays["has_plain_background"]}

    return load_or_build(corpus.work_directory / f"portraits-{name}.npz", build)
