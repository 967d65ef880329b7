"""Matching decoded watermarks and rendered faces against the releases in a vault."""

from collections.abc import Sequence
from dataclasses import dataclass
from heapq import nlargest

import cv2
import numpy as np

from facenym.analysis.analyzer import FaceAnalyzer
from facenym.analysis.face import create_face
from facenym.generators.registry import GeneratorRegistry
from facenym.geometry import crop_image, get_window_matrix, transform_mesh
from facenym.landmarks import get_face_width
from facenym.pipelines.enrollment.candidate_scorer import CandidateScorer
from facenym.pipelines.tracing.accumulator import SoftBitAccumulator, WatermarkMatch
from facenym.types import MAX_CHILD_AGE, Array, Image
from facenym.vault.records import Release
from facenym.vault.store import Vault
from facenym.watermark.decoder import LOCK_MEAN_MAGNITUDE
from facenym.watermark.signatures import CODEBOOK_COUNT, MAX_P_VALUE, find_best_match
from facenym.watermark.watermarker import Watermarker

_SIMILARITY_QUANTILE = 0.1
"""Of several views, this fraction may be poor."""
_MIN_WEAK_WATERMARK_SIMILARITY = 0.55
_CHILD_STRANGER_SIMILARITY = 0.3
"""Inpainted children resemble all other children by this much, so their cosines are rescaled to make it 0."""
_EARLY_EXIT_MEAN_MAGNITUDE = 1.2 * LOCK_MEAN_MAGNITUDE
_SEARCHED_CODEBOOK_COUNT = 3
_CROP_SIZE_PX = 192


@dataclass(frozen=True)
class ReleaseMatcher:
    """Decodes the watermark of a face, and finds its release in `vault`."""

    analyzer: FaceAnalyzer
    generators: GeneratorRegistry
    watermarker: Watermarker
    vault: Vault

    def decode_face(self, image: Image, mesh: Array) -> SoftBitAccumulator:
        """Return the soft bits of the face at `mesh` (N, 3) in `image`."""
        soft_bits = SoftBitAccumulator()
        for index, decoder in enumerate(self.watermarker.decoders):
            if index == len(self.watermarker.carriers) and soft_bits.max_mean_magnitude > LOCK_MEAN_MAGNITUDE:
                break  # the latent watermark must not overrule a keyed one
            decoded = decoder(image, mesh)
            soft_bits.sums[index, decoded.codebook] += decoded.bits
            soft_bits.max_mean_magnitude = max(soft_bits.max_mean_magnitude, decoded.mean_magnitude)
            if decoded.mean_magnitude > _EARLY_EXIT_MEAN_MAGNITUDE:
                break
        if soft_bits.max_mean_magnitude <= LOCK_MEAN_MAGNITUDE:
            matrix = get_window_matrix(mesh[:, :2].mean(0), 2 * get_face_width(mesh), 0, _CROP_SIZE_PX)
            crop = crop_image(image, matrix, _CROP_SIZE_PX, cv2.BORDER_REPLICATE)
            soft_bits.crop = crop, transform_mesh(matrix, mesh)
        return soft_bits

    def search_signatures(self, soft_bits: SoftBitAccumulator) -> tuple[float, bytes, int]:
        """Return the lowest p-value for `soft_bits`, corrected for the search, with its signature and decoder index."""
        sums, load_signatures = soft_bits.sums, self.vault.releases.load_signatures
        searches = [(key, key[1]) for key in sums if key[1] is not None]
        searches = nlargest(_SEARCHED_CODEBOOK_COUNT, searches, lambda search: np.linalg.norm(sums[search[0]]))
        searches += [(key, codebook) for key in sums if key[1] is None for codebook in range(CODEBOOK_COUNT)]
        matches = [(find_best_match(sums[key], load_signatures(codebook)), key[0]) for key, codebook in searches]
        corrected = ((min(x.p_value * len(searches), 1), x.signature, index) for x, index in matches if x)
        return min(corrected, default=(1, b"", 0))

    def find_match(self, soft_bits: SoftBitAccumulator, correction: int = 1) -> WatermarkMatch | None:
        """Return the release of `soft_bits`, if its p-value times the Bonferroni `correction` is significant."""
        p_value, signature, decoder_index = self.search_signatures(soft_bits)
        if (p_value := p_value * correction) > MAX_P_VALUE:
            return None
        release = self.vault.releases.get_release(signature)
        # The mean of many watermarks contains each one weakly. Added to another face, it must match no release.
        # Nor must the latent watermark, which has no key and always counts as weak.
        if soft_bits.crop and not self.shows_identity(release, soft_bits.crop):
            return None
        return WatermarkMatch(release, p_value, decoder_index)

    def shows_identity(self, release: Release, crop: tuple[Image, Array]) -> bool:
        """Return whether the face in `crop`, an image and its mesh, resembles the stored identity of `release`."""
        if release.revoked and release.person is None:  # forgotten
            return False
        view = CandidateScorer(create_face(self.analyzer, *crop), True)
        return self.compute_release_similarity(release, [view]) >= _MIN_WEAK_WATERMARK_SIMILARITY

    def compute_release_similarity(self, release: Release, views: Sequence[CandidateScorer]) -> float:
        """Return the cosine of the face in `views` with the identity of `release` rendered over it."""
        appearance = self.vault.get_appearance(release.identity)
        generator = self.generators.get_verifier(release.generator, appearance)
        similarities = [view.compute_rerender_similarity(generator, appearance) for view in views]
        is_child = appearance.latent is not None and appearance.latent.traits.age < MAX_CHILD_AGE
        baseline = _CHILD_STRANGER_SIMILARITY * is_child
        return (float(np.quantile(similarities, _SIMILARITY_QUANTILE)) - baseline) / (1 - baseline)
