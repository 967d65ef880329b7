"""The demo: enrolling, anonymizing and tracing synthetic faces in a temporary vault."""

import io
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import PIL.Image
from PIL import ImageDraw, ImageFont

from facenym.api import Facenym
from facenym.atomic import atomic_write_bytes
from facenym.errors import UsageError
from facenym.generators.mesh.generator import MeshGenerator
from facenym.generators.mesh.synthetic_subject import SyntheticSubject
from facenym.generators.registry import DEFAULT_GENERATOR, GeneratorName
from facenym.media.image_encoding import encode_image
from facenym.media.images import read_image
from facenym.pipelines.options import Options
from facenym.pipelines.results import FaceResult
from facenym.types import Image

_TILE_SIZE_PX = 288
_CAPTION_HEIGHT_PX = 40
_BROAD_SMILE = 0.9
_SLIGHT_SMILE = 0.3
_ENROLLMENT_SMILE = 0.8
_LEAK_ROTATION_DEG = 1.5


def run_demo(
    output_directory: Path, overwrite: bool, log: Callable[[str], None], generator: GeneratorName = DEFAULT_GENERATOR
) -> bool:
    """Write `demo.png` into `output_directory`, and `log` each step. Return whether every release was traced."""
    target = output_directory / "demo.png"
    if target.exists() and not overwrite:
        raise UsageError(f"{target} already exists; --overwrite replaces it")
    mesh_generator = MeshGenerator()
    alice, others = (
        SyntheticSubject(mesh_generator, 1, 1, 30),
        [SyntheticSubject(mesh_generator, 2, 0, 32, 1), SyntheticSubject(mesh_generator, 3, 1, 28, 3)],
    )
    photos = [
        alice.render_portrait(-10, smile=1),
        alice.render_portrait(12, roll=-5),
        others[0].render_portrait(6, smile=_BROAD_SMILE),
    ]
    photos.append(others[1].render_portrait(-8, 4, 4, _SLIGHT_SMILE))

    with tempfile.TemporaryDirectory() as directory, Facenym(Path(directory, "vault"), Path(directory, "key")) as nym:
        for index, photo in enumerate([alice.render_portrait(), alice.render_portrait(6, 5, smile=_ENROLLMENT_SMILE)]):
            atomic_write_bytes(Path(directory, "alice", f"{index}.png"), encode_image(photo, ".png"))
        log(f"Enrolled alice from {nym.enroll('alice', Path(directory, 'alice')).photos} drawn photos.")
        # Separately, because two faces of one image never share an identity.
        results = [*map(nym.run(Options(recipient="newsroom", generator=generator)).anonymize, photos)]
        after, replaced_faces = np.hstack([x.image for x in results]), [face for x in results for face in x.faces]
        log(f"Anonymized {len(replaced_faces)} faces for the newsroom.")
        Path(directory, "leak.jpg").write_bytes(_distort_image(after))
        leak = read_image(Path(directory, "leak.jpg")).pixels
        traced_faces = nym.trace_image(leak)
    log("It leaked: shrunk, tilted and saved as a poor JPEG. Tracing the leak:")
    for face in sorted(traced_faces, key=lambda face: face.box):
        log(f"  {_format_label(face)}" + (f", release {face.release}" if face.release else ""))

    rows = [
        _render_row(np.hstack(photos), "Before: drawn by facenym to stand in for photos. The first two are alice."),
        _render_row(after, "After: same pose and expression, a new face. alice gets the same one twice."),
        _render_row(leak, "Leaked at two thirds of the size, tilted, as JPEG 60, and traced.", traced_faces),
    ]
    atomic_write_bytes(target, encode_image(np.vstack(rows), ".png"), overwrite=overwrite)
    log(f"Wrote {target}")
    issued, traced = ({face.release for face in faces if face.release} for faces in (replaced_faces, traced_faces))
    return bool(issued) and traced == issued


def _distort_image(image: Image) -> bytes:
    buffer = io.BytesIO()
    small = PIL.Image.fromarray(image).resize((image.shape[1] * 2 // 3, image.shape[0] * 2 // 3))
    small.rotate(_LEAK_ROTATION_DEG, PIL.Image.Resampling.BICUBIC, fillcolor=tuple(image[0, 0])).save(
        buffer, "JPEG", quality=60
    )
    return buffer.getvalue()


def _format_label(face: FaceResult) -> str:
    return f"{face.person or 'not enrolled'}, given to {face.recipient}" if face.verdict == "traced" else face.verdict


def _render_row(image: Image, caption: str, faces: tuple[FaceResult, ...] = ()) -> Image:
    scale = _TILE_SIZE_PX / len(image)
    row = PIL.Image.new("RGB", (4 * _TILE_SIZE_PX, _TILE_SIZE_PX + _CAPTION_HEIGHT_PX), "white")
    row.paste(
        PIL.Image.fromarray(image).resize((row.width, _TILE_SIZE_PX), PIL.Image.Resampling.LANCZOS),
        (0, _CAPTION_HEIGHT_PX),
    )
    draw = ImageDraw.Draw(row)
    draw.text((10, _CAPTION_HEIGHT_PX / 2), caption, "black", ImageFont.load_default(19), "lm")
    for face in faces:
        left, top, right, bottom = np.array(face.box) * scale + [0, _CAPTION_HEIGHT_PX] * 2
        color, font = "#0b6b35" if face.verdict == "traced" else "#a31515", ImageFont.load_default(15)
        draw.rectangle((left, top, right, bottom), outline=color, width=2)
        position = (left + right) / 2, row.height - 14
        draw.rectangle(tuple(np.add(draw.textbbox(position, _format_label(face), font, "mm"), [-6, -4, 6, 4])), color)
        draw.text(position, _format_label(face), "white", font, "mm")
    return np.asarray(row)
