"""Vertex indices and measurements of the face mesh: MediaPipe's 468 vertices, then the two iris centers.

Left and right refer to the image, for an upright face. Each contour runs from left to right and includes both corners.
"""

import math

import numpy as np

from facenym.types import Array

SURFACE_POINT_COUNT = 468
IRISES = [468, 469]

OVAL = [10, 338, 297, 332, 284, 251, 389, 356, 454, 323, 361, 288, 397, 365, 379, 378, 400, 377]
OVAL += [152, 148, 176, 149, 150, 136, 172, 58, 132, 93, 234, 127, 162, 21, 54, 103, 67, 109]
"""The face contour, clockwise from the top."""

UPPER_LIDS = [[33, 246, 161, 160, 159, 158, 157, 173, 133], [362, 398, 384, 385, 386, 387, 388, 466, 263]]
LOWER_LIDS = [[33, 7, 163, 144, 145, 153, 154, 155, 133], [362, 382, 381, 380, 374, 373, 390, 249, 263]]
LASH_TOPS = [[247, 30, 29, 27, 28, 56, 190], [414, 286, 258, 257, 259, 260, 467]]
"""The row of vertices above each upper eyelid, excluding the corners."""
UPPER_LIP = [78, 191, 80, 81, 82, 13, 312, 311, 310, 415, 308]
LOWER_LIP = [78, 95, 88, 178, 87, 14, 317, 402, 318, 324, 308]
"""The inner edges of the lips."""

OPENINGS = [*zip(UPPER_LIDS, LOWER_LIDS, strict=True), (UPPER_LIP, LOWER_LIP)]
"""The upper and lower edges of the eyes and the mouth."""

MOUTH_CORNERS = [61, 291]
BROW_TOPS = [105, 334]
LEFT = 234
RIGHT = 454
TOP = 10
CHIN = 152
NOSE_TIP = 4

_FIVE_POINT_INDICES = [
    *(upper + lower for upper, lower in OPENINGS[:2]),
    [NOSE_TIP],
    MOUTH_CORNERS[:1],
    MOUTH_CORNERS[1:],
]
_FIVE_POINT_WEIGHTS = np.array(
    [np.bincount(indices, minlength=SURFACE_POINT_COUNT) / len(indices) for indices in _FIVE_POINT_INDICES]
)


def get_five_points(mesh: Array) -> Array:
    """Return the (5, 2) eye centers, nose tip and mouth corners of `mesh`, as in `Detection.points`."""
    return _FIVE_POINT_WEIGHTS @ mesh[:SURFACE_POINT_COUNT, :2]


def get_yaw_pitch(mesh: Array) -> tuple[float, float]:
    """Return the yaw and pitch of the (N, 3) `mesh` in degrees. Both are 0 for a frontal face."""
    right, down = mesh[RIGHT] - mesh[LEFT], mesh[CHIN] - mesh[TOP]
    down = down - right * (down @ right / (right @ right))
    yaw, pitch = (math.degrees(math.atan2(z, math.hypot(x, y))) for x, y, z in (right.tolist(), down.tolist()))
    return yaw, pitch


def get_face_width(mesh: Array) -> float:
    """Return the ear-to-ear distance of the (N, 3) `mesh` in pixels, which is independent of pose."""
    return float(np.linalg.norm(mesh[RIGHT] - mesh[LEFT]))
