"""The faces that a receipt keeps, so that the manifest of a resumed run lists those of the skipped files too."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from facenym.pipelines.results import FaceResult
from facenym.vault.store import Vault


def encode_faces(vault: Vault, faces: Iterable[FaceResult]) -> bytes:
    """Serialize `faces` with people's ids in place of their names, since receipts outlive an erasure."""

    def encode_face(face: FaceResult) -> dict[str, Any]:
        person = vault.find_person(face.person) if face.person else None
        return asdict(face) | {"person": person and person.id, "recipient": None}

    return json.dumps([*map(encode_face, faces)]).encode()


def decode_faces(vault: Vault, encoded: bytes) -> tuple[FaceResult, ...]:
    """Invert `encode_faces`. A person who has been forgotten since is None."""

    def decode_face(row: dict[str, Any]) -> FaceResult:
        person = row["person"] and vault.find_person_by_id(row["person"])
        landmarks = row["landmarks"] and tuple(map(tuple, row["landmarks"]))
        row.update(person=person and person.name, box=tuple(row["box"]), landmarks=landmarks)
        return FaceResult(**row)

    return tuple(map(decode_face, json.loads(encoded)))
