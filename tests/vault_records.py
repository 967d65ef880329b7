"""Small vault records, for tests of storage that need no models."""

import os

import numpy as np

from facenym.types import Appearance, Traits
from facenym.vault.encrypted_database import generate_id, get_utc_now
from facenym.vault.records import IdentityVectors, Release, Template

TRAITS = Traits(1, 30, np.ones(7) / 8)
VECTORS = IdentityVectors("recogniser-1", np.ones(4), np.ones(4), TRAITS)
APPEARANCE = Appearance(np.zeros((468, 3)), np.zeros((2, 16, 16, 4), np.uint8))


def create_release(identity_id, recipient=None, created=None):
    return Release(generate_id(), identity_id, None, recipient, os.urandom(17), created or get_utc_now(), "mesh")


def add_person(vault, name, recipient=None, context="oncology"):
    """Add `name` with a template of two photos, an identity and a release, and return the release."""
    person = vault.save_person(name, lambda _: Template("recogniser-1", 2, np.arange(4.0), TRAITS))
    release = create_release(vault.add_identity(person, context, VECTORS, APPEARANCE), recipient)
    vault.releases.add_releases([release])
    return release
