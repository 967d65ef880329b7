"""The operations that an evaluation needs from the pipelines, beyond the public methods of `Facenym`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from facenym.analysis.face import Face, detect_faces
from facenym.api import Facenym
from facenym.generators.protocols import IdentitySpec
from facenym.generators.registry import GENERATORS
from facenym.ownership.tokens import Proof, Token
from facenym.pipelines.anonymization.run import Run
from facenym.pipelines.anonymization.video import anonymize_video_file
from facenym.pipelines.tracing.image import find_watermarks
from facenym.pipelines.verification.inputs import VerificationInput, analyze_image
from facenym.pipelines.verification.verifier import create_live_proof, evaluate_claim
from facenym.types import Array, Image, Traits
from facenym.vault.encrypted_database import generate_id
from facenym.vault.records import Release
from facenym.watermark.encoder import embed_watermark
from facenym.watermark.signatures import compute_signature

_PROOF_SUBJECT = bytes(32)


def anonymize_video(run: Run, input_path: Path, output_path: Path, name: str | None) -> None:
    """Anonymize the video at `input_path` as part of `run`. `name` identifies its main face."""
    anonymize_video_file(run, input_path, output_path, name, [], lambda _: None)


@dataclass(frozen=True)
class PipelineAdapter:
    """Access to the models, keys and vault of `nym`."""

    nym: Facenym

    def detect_faces(self, image: Image) -> list[Face]:
        """Return the faces in `image`, the main face first."""
        return detect_faces(self.nym.analyzer, image)

    def estimate_traits(self, image: Image, keypoints: Array) -> Traits:
        """Return the apparent sex, age and group of the face at `keypoints` (5, 2) in `image`."""
        return self.nym.analyzer.steering_recognizer.embed_with_traits(image, keypoints)[1]

    def embed_signature(self, image: Image, mesh: Array, signature: bytes) -> None:
        """Embed `signature` under the vault's current key in the face at `mesh`. Modifies `image`."""
        embed_watermark(self.nym.watermarker.carriers[0], image, mesh, signature)

    def compute_best_p_value(self, image: Image, mesh: Array) -> float:
        """Return the p-value of the release in the vault that best matches the face at `mesh` in `image`."""
        return self.nym.matcher.search_signatures(self.nym.matcher.decode_face(image, mesh))[0]

    def decode_release(self, image: Image, release: Release) -> tuple[bool, Array | None]:
        """Return whether `image` traces to `release`, and the (128,) soft bits of that face or else the main face."""
        faces = find_watermarks(self.nym.matcher, image)
        traced = [face for face in faces if face.match and face.match.release.id == release.id]
        soft_bits = (traced or faces)[0].soft_bits.sums.values() if faces else []
        return bool(traced), max(soft_bits, key=np.linalg.norm, default=None)

    def swap_identity(self, generator_name: str, target: Face, source: Face) -> tuple[Image, Array]:
        """Return the watermarked image of `target` with the identity of `source`, and the rendered face's mesh."""
        generator, image = self.nym.generators.get_in_place_generator(generator_name), target.image.copy()
        appearance = generator.create_appearance(
            IdentitySpec(source.get_embedding(GENERATORS[generator_name].embedding_space), target.features[1], 0)
        )
        patch = generator.render_in_place(image, target.mesh, target.parsing, appearance)
        patch.paste(image)
        self.embed_signature(
            image,
            patch.mesh,
            compute_signature(self.nym.vault.key.derive_subkey("signature"), generate_id(), "", None, None),
        )
        return image, patch.mesh

    def analyze_for_verification(self, image: Image) -> VerificationInput:
        """Return what `verify_proof` needs of the main face in `image`."""
        return analyze_image(self.nym.matcher, image)

    def create_proof(self, token: Token, live_face: Face) -> Proof:
        """Return a new proof from `token` and `live_face`."""
        return create_live_proof(self.nym.vault, token, live_face, _PROOF_SUBJECT)

    def verify_proof(self, verification_input: VerificationInput, proof: Proof, challenge_id: str | None = None) -> str:
        """Return the verdict on the claim of `proof` to the face in `verification_input`."""
        return evaluate_claim(self.nym.matcher, verification_input, proof, _PROOF_SUBJECT, challenge_id).verdict
