"""Keyed pseudonyms for the directories, files and names of a run."""

import hashlib
import hmac
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from facenym.errors import UsageError
from facenym.media.formats import MEDIA_SUFFIXES
from facenym.media.paths import FileJob
from facenym.pipelines.datasets.vocabulary import is_layout_name
from facenym.pipelines.options import normalize_context, normalize_text
from facenym.pipelines.results import FileResult
from facenym.vault.pseudonyms import Original, find_or_add_pseudonyms, link_pseudonyms
from facenym.vault.store import Vault

_PSEUDONYM_HEX_DIGITS = 16
_SALT_BYTES = 2**16
_DEFAULT_IMAGE_SUFFIX = ".png"


class Pseudonymizer:
    """Issues the pseudonyms of `context` for paths under the directory `root`, and stores them in `vault`.

    A new pseudonym is the HMAC of its original and of the first bytes of a source file. So it is the same in every
    vault with this key, yet after an erasure the key and a guessed name do not suffice to compute it again.
    """

    def __init__(self, vault: Vault, context: str, root: Path):
        self._storage, self._context, self.root = vault.storage, normalize_context(context), root
        self._key = vault.key.derive_subkey("pseudonym")
        self._pseudonyms: dict[Original, str] = {}
        self._originals_by_source: dict[Path, Original] = {}
        self._names_by_original: dict[Original, set[str]] = defaultdict(set)
        self.directory_pseudonyms: dict[str, str] = {}
        """By the name of each renamed directory."""

    def get_name_pseudonym(self, name: str, salt_path: Path) -> str:
        """Return the pseudonym of `name`. A new one is salted with the file `salt_path`."""
        self._issue_pseudonyms({(original := Original("name", name, self._context)): salt_path})
        return self._pseudonyms[original]

    def get_person_pseudonym(self, name: str, salt_path: Path) -> str:
        """Like `get_name_pseudonym`, for a person in the vault. Forgetting them erases it."""
        self._names_by_original[Original("name", name, self._context)].add(name)
        return self.get_name_pseudonym(name, salt_path)

    def get_file_pseudonym(self, source: Path) -> str:
        """Return the pseudonym of `source`, whose job was given to `add_jobs`."""
        return self._pseudonyms[self._originals_by_source[source]]

    def add_jobs(self, jobs: Iterable[FileJob]) -> None:
        """Issue a pseudonym for the target of each of `jobs`."""
        salt_paths: dict[Original, Path] = {}
        for job in sorted(jobs, key=lambda job: job.target):
            relative_path = job.target.relative_to(self.root) if self.root in job.target.parents else job.target
            stem_path = relative_path.with_suffix("") if job.target.suffix.lower() in MEDIA_SUFFIXES else relative_path
            self._originals_by_source[job.source] = original = Original("file", stem_path.as_posix(), self._context)
            salt_paths.setdefault(original, job.source)
        self._issue_pseudonyms(salt_paths)

    def rename_jobs(self, jobs: Sequence[FileJob]) -> list[FileJob]:
        """Return `jobs` with pseudonymous targets. A directory such as `train` or `images` keeps its name."""
        self.add_jobs(jobs)
        person_names = {job.target.parent: _normalize_name(job.person_name) for job in jobs if job.person_name}
        originals: dict[Path, Original] = {}
        salt_paths: dict[Original, Path] = {}
        for job in sorted(jobs, key=lambda job: job.target):
            for directory in job.target.parents[: len(job.target.parts) - len(self.root.parts) - 1]:
                if directory in person_names or not is_layout_name(directory.name):
                    original = Original("name", person_names.get(directory, directory.name), self._context)
                    originals[directory] = original
                    salt_paths.setdefault(original, job.source)
        self._issue_pseudonyms(salt_paths)
        for directory, original in originals.items():
            self.directory_pseudonyms.setdefault(directory.name, self._pseudonyms[original])

        def rename_directory(directory: Path) -> Path:
            if directory == self.root:
                return directory
            name = self._pseudonyms[originals[directory]] if directory in originals else directory.name
            return rename_directory(directory.parent) / name

        renamed_jobs = []
        for job in jobs:
            suffix = job.target.suffix if job.target.suffix.lower() in MEDIA_SUFFIXES else _DEFAULT_IMAGE_SUFFIX
            target = rename_directory(job.target.parent) / (self.get_file_pseudonym(job.source) + suffix)
            renamed_jobs.append(replace(job, target=target))
            if name := person_names.get(job.target.parent):
                self._names_by_original[self._originals_by_source[job.source]].add(name)
                self._names_by_original[Original("name", name, self._context)].add(name)
        return renamed_jobs

    def link_people(self, results: Iterable[FileResult]) -> None:
        """Record whom each pseudonym concerns, including the people recognized in the files of `results`."""
        for result in results:
            if original := self._originals_by_source.get(result.file):
                self._names_by_original[original].update(face.person for face in result.faces if face.person)
        link_pseudonyms(self._storage, self._names_by_original)

    def _issue_pseudonyms(self, salt_paths: Mapping[Original, Path]) -> None:
        def derive_pseudonym(original: Original) -> str:
            message = json.dumps(original).encode() + _compute_salt(salt_paths[original])
            # The kind's initial keeps YAML and spreadsheets from reading a pseudonym as a number.
            return original.kind[0] + hmac.new(self._key, message, "sha256").hexdigest()[:_PSEUDONYM_HEX_DIGITS]

        missing = [original for original in salt_paths if original not in self._pseudonyms]
        self._pseudonyms |= find_or_add_pseudonyms(self._storage, missing, derive_pseudonym)


def _normalize_name(name: str) -> str:
    with suppress(UsageError):  # the directory's files fail later, with this message
        return normalize_text(name, "name")
    return name


def _compute_salt(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:  # an unreadable source fails later, and is not published
        return hashlib.sha256(file.read(_SALT_BYTES)).digest()
    return b""
