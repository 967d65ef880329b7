"""Loading the appearance with which a person is rendered."""

from facenym.generators.registry import GeneratorRegistry, get_generator_info
from facenym.pipelines.anonymization.plan import Assignment
from facenym.types import Appearance
from facenym.vault.records import IdentityVectors
from facenym.vault.store import Vault

_CACHE_SIZE = 32


class AppearanceCache:
    """Appearances at the resolution that a face needs. `vault` clears the cache when a person is forgotten."""

    def __init__(self, vault: Vault, generators: GeneratorRegistry):
        self._vault, self._generators = vault, generators
        self._get_cached = vault.cache_by_identity(self._load_appearance, _CACHE_SIZE)

    def get_appearance(self, assignment: Assignment, width_px: float) -> Appearance:
        """Return the appearance of the released identity in `assignment`, for a face of up to `width_px`."""
        release = assignment.release
        assert release
        is_full_size = width_px >= get_generator_info(release.generator).full_size_min_width_px
        return self._get_cached(release.identity, release.generator, is_full_size, assignment.vectors)

    def _load_appearance(
        self, identity_id: str, generator_name: str, is_full_size: bool, vectors: IdentityVectors | None
    ) -> Appearance:
        appearance = self._vault.get_appearance(identity_id)
        appearance = vectors.attach_to(appearance) if vectors else appearance
        generator = self._generators.get_generator(generator_name)
        return generator.upscale_appearance(appearance) if is_full_size else appearance
