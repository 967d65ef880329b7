"""The `ownership` protocol: the verdicts of `facenym verify` for owners and impostors, and linkability."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from facenym.analysis.face import Face
from facenym.errors import InputError, UsageError
from facenym.evaluation.attacks.distortions import compress_image
from facenym.evaluation.dataset import Dataset
from facenym.evaluation.methods import open_temporary_facenym
from facenym.evaluation.metrics import compute_auc
from facenym.evaluation.metrics.recognizers import EvaluationRecognizer
from facenym.evaluation.pipeline_adapter import PipelineAdapter
from facenym.evaluation.progress import ProgressTracker
from facenym.evaluation.releases import WatermarkedImage, anonymize_with_original
from facenym.evaluation.reports.audit_result import AuditResult, TableRows
from facenym.evaluation.study import Study
from facenym.landmarks import get_five_points
from facenym.models.registry import STEERING_RECOGNIZER
from facenym.ownership.tokens import Proof, Token
from facenym.pipelines.anonymization.run import Run
from facenym.pipelines.options import Options
from facenym.pipelines.subjects import load_subject
from facenym.pipelines.verification.inputs import VerificationInput
from facenym.types import Array

_IMAGES_PER_OWNER = 4
_JPEG_QUALITY = 75
_VERDICTS_NOTE = (
    "Each person with four images is enrolled from two, is anonymized in the third, and presents the fourth as the"
    f" live face. Released faces are saved as JPEG {_JPEG_QUALITY}."
)
_LINKING_NOTE = (
    "Whether the first item can be linked to the second. Chance level is an AUC of 0.5, and a first-rank rate of one"
    " over the number of people. Where the AUC is below 0.5, the least similar item is ranked first."
)


@dataclass(frozen=True)
class _Owner:
    name: str
    token: Token
    live_face: Face
    output: WatermarkedImage
    verification_input: VerificationInput
    identity_vector: Array


def run_audit(dataset: Dataset, study: Study, track_progress: ProgressTracker) -> AuditResult:
    """Enroll each person of `dataset` who has four images, and verify their claims and `study.tries` attacks."""
    paths_by_person = defaultdict(list)
    for file, person in zip(dataset.files, dataset.people, strict=True):
        paths_by_person[str(person)].append(dataset.directory / file)
    people = [(name, paths) for name, paths in paths_by_person.items() if len(paths) >= _IMAGES_PER_OWNER]
    with open_temporary_facenym() as nym:
        pipeline, run, result = (
            PipelineAdapter(nym),
            nym.run(Options(generator=study.generators[0])),
            AuditResult(),
        )
        enrolled = (_enroll_owner(pipeline, run, *item) for item in track_progress(people, "enrolling", len(people)))
        if len(owners := list(filter(None, enrolled))) < 2:
            raise UsageError(f"{dataset.directory} must contain at least two people with four usable images each")
        result.add_table("Verdicts", _VERDICTS_NOTE, _count_verdicts(pipeline, owners, study.tries, track_progress))
        result.add_table("Linking", _LINKING_NOTE, _measure_linkability(pipeline, run, owners, study, track_progress))
    return result


def _enroll_owner(pipeline: PipelineAdapter, run: Run, name: str, paths: list[Path]) -> _Owner | None:
    try:
        token = Token.from_text(pipeline.nym.enroll(name, paths[:2], token=True).token or "")
        source, live_face = (load_subject(pipeline.nym.analyzer, path) for path in paths[2:_IMAGES_PER_OWNER])
        if (output := anonymize_with_original(run, source.image, name)) is None:
            return None
        verification_input = pipeline.analyze_for_verification(compress_image(output.image, "JPEG", _JPEG_QUALITY))
    except InputError:
        return None
    vector = pipeline.nym.vault.get_appearance(output.release.identity).vectors[STEERING_RECOGNIZER]
    return _Owner(name, token, live_face, output, verification_input, vector)


def _count_verdicts(
    pipeline: PipelineAdapter, owners: list[_Owner], max_attempts: int, track_progress: ProgressTracker
) -> TableRows:
    verdicts: dict[str, Counter[str]] = defaultdict(Counter)

    def verify(case: str, verification_input: VerificationInput, proof: Proof, challenge_id: str | None = None) -> None:
        verdicts[case][pipeline.verify_proof(verification_input, proof, challenge_id)] += 1

    def create_proof(token_holder: _Owner, presenter: _Owner) -> Proof:
        return pipeline.create_proof(token_holder.token, presenter.live_face)

    spent_proofs = {owner.name: create_proof(owner, owner) for owner in owners}
    for owner in owners:
        verify("the owner, on another photo", owner.verification_input, spent_proofs[owner.name])
    pair_count = len(owners) * (len(owners) - 1)
    pairs = np.random.default_rng(0).choice(pair_count, min(max_attempts, pair_count), replace=False)
    for pair in track_progress(pairs, "impostors", len(pairs)):
        owner, impostor = owners[pair % len(owners)], owners[(pair + 1 + pair // len(owners)) % len(owners)]
        verify("a stolen face, with the thief's token", owner.verification_input, create_proof(impostor, impostor))
        verify("a stolen face and token", owner.verification_input, create_proof(owner, impostor))
        # Embedding with the vault's own key is the best case for an attacker who copies a watermark.
        live_face, output = impostor.live_face, impostor.output
        image, mesh = (
            (live_face.image.copy(), live_face.mesh) if pair % 2 else (output.unmarked_image.copy(), output.mesh)
        )
        pipeline.embed_signature(image, mesh, owner.output.release.signature)
        transplant = pipeline.analyze_for_verification(image)
        verify("the mark on another face, real or virtual", transplant, create_proof(owner, owner))
        replay_case = "a replayed proof, or an old face for a new challenge"
        if pair % 2:
            verify(replay_case, owner.verification_input, spent_proofs[owner.name])
        else:
            verify(replay_case, owner.verification_input, create_proof(owner, owner), pipeline.nym.challenge().id)
    return {case: {"tries": x.total(), "accepted": x["genuine"] / x.total(), **x} for case, x in verdicts.items()}


def _measure_linkability(
    pipeline: PipelineAdapter, run: Run, owners: list[_Owner], study: Study, track_progress: ProgressTracker
) -> TableRows:
    embeddings = np.array([owner.live_face.features[0] for owner in owners])
    rotated = [np.array([Token.generate("").rotate_vector(embedding) for embedding in embeddings]) for _ in range(2)]
    cases = {
        "a proof, and the real face": (rotated[0], embeddings),
        "proofs under two tokens": (rotated[0], rotated[1]),
        "an identity's vector, and the real face": (np.array([owner.identity_vector for owner in owners]), embeddings),
    }
    reissues = []
    for owner in track_progress(owners, "revoking", len(owners)):
        pipeline.nym.revoke(owner.name)
        if reissued := anonymize_with_original(run, owner.live_face.image, owner.name):
            reissues.append((owner.output, reissued))
    for recognizer in map(EvaluationRecognizer, study.recognisers):
        pairs = np.array(
            [[recognizer(output.image, get_five_points(output.mesh)) for output in pair] for pair in reissues]
        )
        cases[f"a revoked face, and the new one on another photo: {recognizer.name}"] = pairs[:, 0], pairs[:, 1]
    rows: TableRows = {}
    for name, (probes, gallery) in cases.items():
        cosines, is_genuine = probes @ gallery.T, np.eye(len(probes), dtype=bool)
        auc = compute_auc(cosines[is_genuine], cosines[~is_genuine])
        first_rank_rate = np.mean((np.sign(auc - 0.5) * cosines).argmax(1) == np.arange(len(probes)))
        rows[name] = {"people": len(probes), "AUC": auc, "first rank": float(first_rank_rate)}
    return rows
