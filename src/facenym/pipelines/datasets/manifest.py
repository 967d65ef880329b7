"""The manifest of a run: one JSON line for each file and face, with no real name."""

import hmac
import json
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from facenym.models.registry import ModelTask, compute_file_digest, find_model
from facenym.pipelines.anonymization.run import Run
from facenym.pipelines.datasets.pseudonymizer import Pseudonymizer
from facenym.pipelines.datasets.vocabulary import is_generic_text
from facenym.pipelines.results import FaceResult, FileResult

MANIFEST_FORMAT = 1
_FACE_FIELDS = "identity", "release", "box", "landmarks", "reason", "start", "end", "page"
_NO_FACE_COLUMNS = dict.fromkeys(["face", "person", *_FACE_FIELDS])


def encode_manifest(run: Run, results: Sequence[FileResult], pseudonymizer: Pseudonymizer) -> bytes:
    """Return the rows of `results`, sorted by pseudonym, since the order of the inputs follows their names."""
    versions, key = _describe_versions(run), run.vault.key.derive_subkey("manifest")
    # A person's pseudonym is salted with the first file that shows them, so the order must not be the caller's.
    results = sorted(results, key=lambda result: (pseudonymizer.get_file_pseudonym(result.file), result.file.suffix))
    rows = (
        file_columns | face_columns | {"versions": versions}
        for result in results
        for file_columns in [_describe_file(result, pseudonymizer, key, run.options.rename)]  # it hashes two files
        for face_columns in _iter_face_columns(result, pseudonymizer)
    )
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def _describe_file(result: FileResult, pseudonymizer: Pseudonymizer, key: bytes, is_renamed: bool) -> dict[str, Any]:
    columns = dict.fromkeys(["file", "sha256", "source_hmac"])
    if result.output:
        path = Path(result.output.name)
        if pseudonymizer.root in result.output.parents:
            path = result.output.relative_to(pseudonymizer.root)
        if is_renamed or is_generic_text(str(path.with_suffix(""))):
            columns["file"] = path.as_posix()
        columns["sha256"] = compute_file_digest(result.output)
        # A plain digest would let anyone who has the source look up its name.
        columns["source_hmac"] = hmac.new(key, compute_file_digest(result.file).encode(), "sha256").hexdigest()
    return {"pseudonym": pseudonymizer.get_file_pseudonym(result.file)} | columns


def _iter_face_columns(result: FileResult, pseudonymizer: Pseudonymizer) -> Iterator[dict[str, Any]]:
    def describe_face(index: int, face: FaceResult) -> dict[str, Any]:
        person = face.person and pseudonymizer.get_person_pseudonym(face.person, result.file)
        return {"action": face.verdict, "face": index, "person": person} | {x: getattr(face, x) for x in _FACE_FIELDS}

    if result.error:  # its message has paths
        reason = "no face found" if result.error.startswith("no face found") else "failed"
        yield {"action": "withheld"} | _NO_FACE_COLUMNS | {"reason": reason}
    elif not result.faces:
        yield {"action": "none"} | _NO_FACE_COLUMNS | {"reason": "no face found"}
    yield from (describe_face(index, face) for index, face in enumerate(result.faces))


def _describe_versions(run: Run) -> dict[str, object]:
    versions: dict[str, object] = {
        "manifest": MANIFEST_FORMAT,
        "facenym": version("facenym"),
        "generator": run.options.generator,
        "mode": run.options.mode,
        "seed": run.options.seed,
    }
    tasks: tuple[ModelTask, ...] = "detector", "recogniser"
    for task, name in zip(tasks, run.analyzer.model_names, strict=True):
        model = find_model(name, task)
        path = model.source if isinstance(model.source, Path) and not model.sha256 else None  # it may name its owner
        versions[task] = "file" if path else model.name
        versions[f"{task}_sha256"] = compute_file_digest(path) if path else model.sha256
    return versions
