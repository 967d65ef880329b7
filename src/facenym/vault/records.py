"""The vault's records and their serialization before encryption. docs/formats.md describes them.

NumPy and OpenCV are imported on use, because the listing commands decode no array.
"""

import json
import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache

from facenym.armor import FORMAT_VERSION
from facenym.models.registry import STEERING_RECOGNIZER
from facenym.types import Appearance, Array, LatentCode, Traits

_LENGTH_PREFIX = struct.Struct("<I")
_JPEG_QUALITY = 95


def _pack(*parts: bytes) -> bytes:
    return FORMAT_VERSION + b"".join(_LENGTH_PREFIX.pack(len(part)) + part for part in parts)


def _unpack(packed: bytes) -> list[bytes]:
    parts, offset = [], len(FORMAT_VERSION)
    while offset < len(packed):
        (length,) = _LENGTH_PREFIX.unpack_from(packed, offset)
        offset += _LENGTH_PREFIX.size + length
        parts.append(packed[offset - length : offset])
    return parts


def _encode_float16(values: Array) -> bytes:
    return values.astype("<f2").tobytes()


def _decode_float16(part: bytes) -> Array:
    import numpy as np

    return np.frombuffer(part, "<f2").astype(np.float32)


@dataclass(frozen=True)
class Template:
    """The average of a person's enrollment photos under one recognizer."""

    recognizer: str
    photo_count: int
    mean: Array
    """The (D,) mean of the photos' unit embeddings."""
    traits: Traits

    def to_bytes(self) -> bytes:
        """Serialize this record."""
        traits = self.traits.to_row()
        return _pack(
            json.dumps([self.recognizer, self.photo_count]).encode(),
            _encode_float16(self.mean),
            _encode_float16(traits),
        )

    @staticmethod
    def from_bytes(packed: bytes) -> Template:
        """Parse `packed`, the result of `to_bytes`."""
        header, mean, traits = _unpack(packed)
        recognizer, photo_count = json.loads(header)
        return Template(recognizer, photo_count, _decode_float16(mean), Traits.from_row(_decode_float16(traits)))

    @staticmethod
    def read_photo_count(packed: bytes) -> int:
        """Return the `photo_count` of `packed` without decoding its vectors."""
        return json.loads(_unpack(packed)[0])[1]


def decode_template_means(templates: dict[str, bytes]) -> Iterator[tuple[str, list[str], Array]]:
    """Yield (recognizer name, keys, (N, D) means) for the serialized `templates`, decoded in bulk for speed."""
    parse_recognizer, groups = cache(lambda header: json.loads(header)[0]), defaultdict[str, dict[str, bytes]](dict)
    for key, (header, mean, _) in zip(templates, map(_unpack, templates.values()), strict=True):
        groups[parse_recognizer(header)][key] = mean
    for recognizer, means in groups.items():
        yield recognizer, [*means], _decode_float16(b"".join(means.values())).reshape(len(means), -1)


@dataclass(frozen=True)
class Person:
    """A named person. `version` increases when they are revoked or renamed."""

    id: str
    name: str
    version: int
    template: Template | None
    """None for a person who is only named by a directory, and not enrolled."""


@dataclass(frozen=True, eq=False)
class IdentityVectors:
    """The embeddings and traits of one virtual identity."""

    recognizer: str
    """The recognizer whose embedding space `target` is in."""
    target: Array
    """The identity's unit vector."""
    rendered: Array
    """The recogniser-1 embedding of the face rendered from `target`."""
    traits: Traits

    def attach_to(self, appearance: Appearance) -> Appearance:
        """Return `appearance` with these vectors and traits."""
        vectors = {STEERING_RECOGNIZER: self.rendered, self.recognizer: self.target}
        return replace(appearance, vectors=vectors, traits=self.traits)

    def to_bytes(self) -> bytes:
        """Serialize this record."""
        return _pack(
            self.recognizer.encode(), *map(_encode_float16, (self.target, self.rendered, self.traits.to_row()))
        )

    @staticmethod
    def from_bytes(packed: bytes) -> IdentityVectors:
        """Parse `packed`, the result of `to_bytes`."""
        recognizer, target, rendered, traits = _unpack(packed)
        return IdentityVectors(
            recognizer.decode(),
            _decode_float16(target),
            _decode_float16(rendered),
            Traits.from_row(_decode_float16(traits)),
        )


@dataclass(frozen=True)
class UnenrolledFace:
    """An unenrolled person's real embedding and virtual identity, kept only during a run."""

    identity: str
    vectors: IdentityVectors
    embedding: Array

    def to_bytes(self) -> bytes:
        """Serialize this record."""
        return _pack(self.identity.encode(), self.vectors.to_bytes(), _encode_float16(self.embedding))

    @staticmethod
    def from_bytes(packed: bytes) -> UnenrolledFace:
        """Parse `packed`, the result of `to_bytes`."""
        identity, vectors, embedding = _unpack(packed)
        return UnenrolledFace(identity.decode(), IdentityVectors.from_bytes(vectors), _decode_float16(embedding))


@dataclass(frozen=True)
class Candidate:
    """A virtual face that is offered but not yet stored."""

    vectors: IdentityVectors
    appearance: Appearance

    def to_bytes(self) -> bytes:
        """Serialize this record."""
        return _pack(self.vectors.to_bytes(), encode_appearance(self.appearance))

    @staticmethod
    def from_bytes(packed: bytes) -> Candidate:
        """Parse `packed`, the result of `to_bytes`."""
        vectors, appearance = _unpack(packed)
        return Candidate(IdentityVectors.from_bytes(vectors), decode_appearance(appearance))


@dataclass(frozen=True)
class Release:
    """One use of an identity in an output, with the signature that its watermark carries."""

    id: str
    identity: str
    person: str | None
    """The person's name, or None if unenrolled or forgotten."""
    recipient: str | None
    signature: bytes
    created: datetime
    generator: str
    challenge: str | None = None
    revoked: bool = False
    """Whether its person has been revoked or forgotten since."""


@dataclass(frozen=True)
class TokenBinding:
    """The link between a token, a person's id and their face."""

    person_id: str
    recognizer: str
    template: Array
    """The person's mean embedding under the token's secret rotation."""
    is_retired: bool = False

    def to_bytes(self) -> bytes:
        """Serialize this record."""
        return _pack(json.dumps([self.person_id, self.recognizer]).encode(), _encode_float16(self.template))

    @staticmethod
    def from_bytes(packed: bytes, is_retired: bool) -> TokenBinding:
        """Parse `packed`, the result of `to_bytes`. `retired` is stored in a column of its own."""
        header, template = _unpack(packed)
        person_id, recognizer = json.loads(header)
        return TokenBinding(person_id, recognizer, _decode_float16(template), is_retired)


@dataclass(frozen=True)
class Challenge:
    """A one-time liveness challenge."""

    id: str
    moves: tuple[str, ...]
    """The moves to perform, in order: `left`, `right`, `blink` or `mouth`."""
    expires: datetime


def encode_appearance(appearance: Appearance) -> bytes:
    """Serialize the shape of `appearance` as float16, its textures as JPEG and their alpha as PNG."""
    import cv2

    atlas = appearance.textures.reshape(-1, *appearance.textures.shape[2:])
    quality = [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY]
    sampling = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    color = cv2.imencode(".jpg", cv2.cvtColor(atlas, cv2.COLOR_RGBA2BGR), quality + sampling)[1]
    alpha = cv2.imencode(".png", atlas[..., 3])[1]
    parts = [_encode_float16(appearance.shape), color.tobytes(), alpha.tobytes()]
    if latent := appearance.latent:
        header = json.dumps([latent.model, latent.style_seed]).encode()
        parts += [header, _encode_float16(latent.vector), _encode_float16(latent.traits.to_row())]
    return _pack(*parts)


def decode_appearance(packed: bytes) -> Appearance:
    """Parse `packed`, the result of `encode_appearance`."""
    import cv2
    import numpy as np

    shape, jpeg, png, *latent_parts = _unpack(packed)
    color, alpha = (cv2.imdecode(np.frombuffer(part, np.uint8), cv2.IMREAD_UNCHANGED) for part in (jpeg, png))
    atlas = cv2.merge([cv2.cvtColor(color, cv2.COLOR_BGR2RGB), alpha])
    latent = _decode_latent(*latent_parts) if latent_parts else None
    return Appearance(_decode_float16(shape).reshape(-1, 3), atlas.reshape(2, -1, *atlas.shape[1:]), latent=latent)


def _decode_latent(header: bytes, vector: bytes, traits: bytes) -> LatentCode:
    model, style_seed = json.loads(header)
    return LatentCode(model, _decode_float16(vector), Traits.from_row(_decode_float16(traits)), style_seed)
