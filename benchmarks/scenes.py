"""Test videos with known ground truth: real talking heads that move over a panning background."""

import av
import cv2
import numpy as np
import skimage.data

from facenym.analysis.detector import Detector
from facenym.geometry import crop_image, get_window_matrix
from facenym.media.video import Clip
from facenym.models.registry import DEFAULT_DETECTOR, MODELS

FRAME_RATE = 30
HEAD_TO_FACE_RATIO = 1.9


def load_talking_heads(clips, size_px=384, frame_count=105):
    """Return, for each of `clips`, square crops at its largest face's first position, forward and then reversed."""
    detector, heads = Detector(MODELS[DEFAULT_DETECTOR]), []
    for path in clips:
        crops, matrix = [], None
        for frame, _ in zip(Clip.open(path).iter_frames(), range(frame_count), strict=False):
            image = frame.to_rgb()
            if matrix is None:
                face = max(detector(image), key=lambda face: face.size * face.score**4)
                matrix = get_window_matrix(face.center, HEAD_TO_FACE_RATIO * face.size, 0, size_px)
            crops.append(crop_image(image, matrix, size_px, cv2.BORDER_REPLICATE))
        heads.append(crops + crops[-2:0:-1])
    return heads


def paste_head(image, head, center, face_size_px):
    """Blend the crop `head` into `image` in place at the xy `center`, scaled to a face of `face_size_px`."""
    size_px = int(HEAD_TO_FACE_RATIO * face_size_px)
    y, x = np.mgrid[-1 : 1 : size_px * 1j, -1 : 1 : size_px * 1j]
    matte = (255 * ((1 - np.hypot(x / 0.85, y)) * 12).clip(0, 1)).astype(np.uint8)
    (left, top), subpixel_offset = np.divmod(np.subtract(center, size_px / 2), 1)
    rgba = np.dstack([cv2.resize(head, (size_px, size_px), interpolation=cv2.INTER_AREA), matte])
    x0, y0 = max(int(left), 0), max(int(top), 0)
    region = image[y0 : max(int(top) + size_px, 0), x0 : max(int(left) + size_px, 0)]
    if region.size:
        matrix = np.column_stack([np.eye(2), subpixel_offset + np.array([left - x0, top - y0])])
        rgba = cv2.warpAffine(rgba, matrix, region.shape[1::-1], flags=cv2.INTER_CUBIC)
        alpha = rgba[..., 3] / np.float32(255)
        region[:] = cv2.blendLinear(rgba[..., :3].copy(), region, alpha, 1 - alpha)


def iter_backgrounds(size_wh):
    """Yield an endless pan over a textured photo, as RGB images of `size_wh`."""
    photo, index = cv2.resize(skimage.data.stereo_motorcycle()[0], None, fx=1.6, fy=1.6), 0
    while True:
        pan = [[1, 0, 150 * np.sin(index / 70)], [0, 1, 30 * np.sin(index / 43)]]
        yield cv2.warpAffine(photo, np.array(pan), size_wh, borderMode=cv2.BORDER_REFLECT)
        index += 1


def iter_group_frames(heads, count, size_wh, frame_count):
    """Yield frames of `count` swaying people in a grid. `heads` repeat with a phase offset if too few."""
    column_count = int(np.ceil(np.sqrt(count * 1.7))) if count > 4 else count
    row_count = -(-count // column_count)
    face_size_px = min(size_wh[0] / column_count / 1.9, size_wh[1] / row_count / 2.1, size_wh[1] / 3.2)
    for index, image in zip(range(frame_count), iter_backgrounds(size_wh), strict=False):
        for person in range(count):
            head, sway = (
                heads[person % len(heads)],
                face_size_px * np.sin(index / np.array([19, 7]) + person) * [0.15, 0.03],
            )
            center = (np.array([person % column_count, person // column_count]) + 0.5) / [
                column_count,
                row_count,
            ] * size_wh + sway
            paste_head(image, head[(index + 37 * (person // len(heads))) % len(head)], center, face_size_px)
        yield image


def write_video(path, images):
    """Encode the RGB `images` to `path` as H.264, with sensor noise and at a high bit rate."""
    rng, grain = np.random.default_rng(0), None
    with av.open(str(path), "w") as output:
        stream = output.add_stream("libx264", FRAME_RATE, {"crf": "21", "preset": "veryfast"})
        for image in images:
            height, width, _ = image.shape
            if grain is None:
                stream.cctx.width, stream.cctx.height, stream.cctx.thread_type = width, height, "AUTO"
                stream.cctx.colorspace = 1
                grain = rng.normal(0, 2, (height + 64, width, 1)).astype(np.int8).repeat(3, 2)
            noisy = cv2.add(image, grain[rng.integers(64) :][:height], dtype=cv2.CV_8U)
            output.mux(stream.encode(av.VideoFrame.from_ndarray(noisy).reformat(format="yuv420p", dst_colorspace=1)))
        output.mux(stream.encode())
