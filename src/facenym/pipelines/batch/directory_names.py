"""Naming the person in each directory for `--people folders`, so that two directories never merge silently."""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from facenym.errors import UsageError
from facenym.pipelines.options import normalize_text
from facenym.vault.directories import get_binding
from facenym.vault.store import Vault


def assign_person_names(vault: Vault, directories: Collection[Path]) -> dict[Path, str]:
    """Return a person's name for each of the resolved `directories`.

    It is the name already bound to the directory, or else the shortest path suffix that no other of `directories`
    shares: `001`, or `siteA/001`. Raise UsageError if an earlier run bound that name to another directory.
    """
    candidates = {directory: _list_path_suffixes(directory) for directory in directories}
    use_counts = Counter(name for names in candidates.values() for name in names)
    person_names = {}
    for directory, names in candidates.items():
        bindings = {}
        for name in names:
            bindings[name] = (person := vault.find_person(name)) and get_binding(vault.storage, person, directory)
            if bindings[name]:
                break
        else:
            name = next((name for name in names if use_counts[name] == 1), directory.as_posix())
        if bindings.get(name) is False:
            raise UsageError(describe_name_conflict(name, directory))
        person_names[directory] = name
    return person_names


def describe_name_conflict(name: str, directory: Path) -> str:
    """Return the error message for `directory` when the person `name` is bound to another directory."""
    return (
        f"an earlier run took {name!r} from a directory other than {directory}. If both hold the same person, give"
        " --people names; if not, rename the directory, or give both directories in one run"
    )


def _list_path_suffixes(directory: Path) -> list[str]:
    """Return the trailing parts of `directory` that are valid names, shortest first."""
    suffixes = []
    with suppress(UsageError):
        for part_count in range(1, len(directory.parts)):
            suffixes.append(normalize_text("/".join(directory.parts[-part_count:]), "name"))
    return suffixes
