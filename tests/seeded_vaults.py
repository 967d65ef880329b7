"""Vaults that a module prepares once and each test copies. A fixed key and seeded ids make their faces reproducible."""

import random
import secrets
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from facenym import Facenym
from facenym.armor import encode_armor


@contextmanager
def _seed_ids(seed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(secrets, "token_bytes", random.Random(seed).randbytes)
        yield patch


@contextmanager
def create_seeded_vault(directory, location="vault"):
    """Yield a Facenym with a new vault and key under `directory`, which is the working directory meanwhile."""
    with _seed_ids(0) as patch:
        patch.chdir(directory)
        Path("config").mkdir()
        Path("config/key").write_text(encode_armor("key", bytes(32)))
        with Facenym(location, "config/key") as nym:
            yield nym


@contextmanager
def open_vault_copy(directory):
    """Copy `directory` into the test's working directory, and yield a Facenym with that vault."""
    shutil.copytree(directory, Path(), dirs_exist_ok=True)
    with _seed_ids(1), Facenym() as nym:  # the first seed would repeat the stored ids
        yield nym
