"""Searching for a new identity that resembles neither the real face nor an issued one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from facenym.analysis.face import Face
from facenym.errors import InputError
from facenym.generators.protocols import IdentityGenerator, IdentitySpec
from facenym.generators.registry import GENERATORS, GeneratorInfo, GeneratorRegistry
from facenym.geometry import l2_normalize
from facenym.identity.comparator import get_comparator
from facenym.identity.gallery import Gallery
from facenym.identity.samplers import Sampler, find_sampler
from facenym.identity.sphere import steer_vector
from facenym.identity.traits import fit_traits, sample_traits
from facenym.identity.vmf import sample_at_cosine
from facenym.models.registry import MODELS, STEERING_RECOGNIZER
from facenym.pipelines.enrollment.candidate_scorer import CandidateScorer
from facenym.pipelines.options import Aim
from facenym.types import MAX_CHILD_AGE, Appearance, Array, Traits
from facenym.vault.records import Candidate, IdentityVectors, Person
from facenym.vault.store import Vault

_MAX_ATTEMPTS = 24
_STRICT_ATTEMPTS = 6
"""The first attempts, in which a candidate must also meet the preferences."""
_MAX_STEERING_STEPS = 3
_MAX_AVOIDED_FACES = 4
_MAX_SMALL_GALLERY_SIZE = 8
"""Up to this many issued faces, the match threshold does not rise with their number."""

_UNSTEERED_COSINE = -0.04
"""Offsets the similarity that the real pose and expression give to any portrait."""
_INITIAL_COSINE = -0.2
_PORTRAIT_CONTEXT_COSINE = -0.08
"""To the person's other identities. It offsets the traits that they share; a lower cosine would link them too."""
_MIN_COSINE = -0.6
_MAX_COSINE = 0.1
_COSINE_PER_SCORE = 0.1


@dataclass(frozen=True)
class _Thresholds:
    """The limits on a rendered candidate. Similarities are cosines of the steering recognizer."""

    steering_tolerance: float = 0.05
    max_real_similarity: float = 0.17
    child_target_similarity: float = 0.1
    max_child_similarity: float = 0.18
    """Above this, recognizers with an adult's threshold often match a child's virtual face to the real one."""
    match_similarity: float = MODELS[STEERING_RECOGNIZER].match_threshold
    match_margin: float = 0.12
    """Below `match_similarity`, because finished faces are slightly more similar than drafts."""
    min_margin_fraction: float = 0.7
    max_feminine_error: float = 0.7
    adult_age: float = 18
    max_real_score: float = 0.3
    max_issued_score: float = 2
    """Calibrated scores, which half of all strangers and one in a hundred reach. All children have high cosines, so
    after the strict attempts a candidate that is within these may exceed the cosine limits."""


_THRESHOLDS = _Thresholds()


class IdentitySearchError(InputError):
    """Every candidate resembled the real face, or an issued synthetic face."""


@dataclass(frozen=True)
class IdentityConstraints:
    """The requirements on a new identity."""

    sampler: Sampler
    traits: Traits | None
    """The traits to fit. With None, they are sampled."""
    in_place: bool
    """Whether it may be composited into the person's photos."""
    aim: Aim
    margin: float | None = None
    """The negated, fixed cosine to the real face. It disables steering."""
    other_identities: Sequence[IdentityVectors] = ()
    """The person's revoked identities and those of other contexts, to which the new one must not be linkable."""
    is_for_portraits: bool = False
    """Whether it is issued for a portrait, which shares no hair or light with those of `other_identities`."""


def create_person_constraints(vault: Vault, person: Person, face: Face) -> IdentityConstraints:
    """Return the default constraints on a new identity of `person`, whose real `face` it is fitted to."""
    traits = person.template.traits if person.template else face.features[1]
    return IdentityConstraints(find_sampler("vmf"), traits, True, "stranger", None, vault.list_person_vectors(person))


@dataclass
class _Steering:
    """The state that carries over from one candidate to the next."""

    axes: Array
    """(N, D): the real face's embedding, then the mean of the person's other identities, if any."""
    cosines: Array
    """(N,): of the identity vector to `axes`."""
    target_similarities: Array
    """(N,): of the rendered face to `axes`."""
    is_adjusted: Array
    """(N,): whether each of `cosines` is corrected toward its target."""
    step_count: int
    scale: float
    """The generator's `steering_scale`."""
    is_child: bool
    """Whether the targets are a child's instead. A negative cosine with a child needs an adult's face."""
    avoided: Sequence[Array] = ()
    """The issued faces that earlier candidates resembled."""

    def steer_spec(self, spec: IdentitySpec) -> IdentitySpec:
        """Return `spec` with its vector at `cosines` to `axes`, and away from `avoided`."""
        cosines = np.array([*self.cosines, *[self.scale * _INITIAL_COSINE] * len(self.avoided)])
        return replace(spec, vector=steer_vector(spec.vector, np.array([*self.axes, *self.avoided]), cosines))

    def measure_errors(self, embedding: Array) -> Array:
        """Return the (N,) cosines by which the rendered `embedding` exceeds the targets that are adjusted."""
        if self.is_child:
            score_errors = _COSINE_PER_SCORE * np.array([_compute_score(embedding, x) for x in self.axes])
            cosine_errors = self.axes @ embedding - _THRESHOLDS.child_target_similarity
            return np.maximum(score_errors, cosine_errors) * self.is_adjusted
        return (self.axes @ embedding - self.target_similarities) * self.is_adjusted


def search_identity(
    generator: IdentityGenerator,
    info: GeneratorInfo,
    face: Face,
    constraints: IdentityConstraints,
    rng: np.random.Generator,
    issued: Sequence[Gallery[Any]],
) -> tuple[IdentityVectors, Appearance]:
    """Return an identity for `face` that matches none in the `issued` galleries, or raise IdentitySearchError."""
    scorer, steering = CandidateScorer(face, constraints.in_place), _create_steering(info, face, constraints)
    has_been_stranger = False
    for attempt in range(_MAX_ATTEMPTS):
        spec = sample_candidate(constraints, steering, rng)
        spec, draft, embedding, rendered_traits = steer_candidate(spec, steering, generator, scorer)
        is_strict = attempt < _STRICT_ATTEMPTS
        matches = _find_issued_matches(embedding, issued, _MAX_ATTEMPTS if steering.is_child else attempt)
        is_suitable = (
            _check_child(embedding, rendered_traits, face, is_strict)
            if steering.is_child
            else check_candidate(embedding, rendered_traits, spec.traits, face, constraints, is_strict)
        )
        if is_suitable and not matches:
            vectors = IdentityVectors(info.embedding_space, spec.vector, embedding, spec.traits)
            return vectors, generator.create_appearance(spec, draft)
        if info.uses_steering_space:
            steering.avoided = [*matches, *steering.avoided][:_MAX_AVOIDED_FACES]
        has_been_stranger |= _is_stranger(embedding, face, is_strict=False)
        if not (is_strict or has_been_stranger):
            break  # the unchanged pixels dominate the embedding
    raise IdentitySearchError("no distinct virtual face was found")


def sample_unrecognized(generators: GeneratorRegistry, face: Face, rng: np.random.Generator) -> Candidate:
    """Return an inpainted identity for a `face` that is too small or too far turned for the recognizer to steer by."""
    embedding, traits = face.features
    vector = sample_at_cosine(embedding, GENERATORS["inpaint"].steering_scale * _INITIAL_COSINE, rng)
    spec = IdentitySpec(vector, fit_traits(traits), int(rng.integers(2**63)))
    vectors = IdentityVectors(STEERING_RECOGNIZER, vector, vector, spec.traits)
    return Candidate(vectors, generators.get_generator("inpaint").create_appearance(spec))


def sample_candidate(constraints: IdentityConstraints, steering: _Steering, rng: np.random.Generator) -> IdentitySpec:
    """Return an unsteered candidate. Issued faces depend on the order in which it draws from `rng`."""
    traits = sample_traits(rng) if constraints.traits is None else fit_traits(constraints.traits)
    style_seed = int(rng.integers(2**63))
    return IdentitySpec(constraints.sampler(steering.axes[0], steering.cosines[0], rng), traits, style_seed)


def steer_candidate(
    spec: IdentitySpec, steering: _Steering, generator: IdentityGenerator, scorer: CandidateScorer
) -> tuple[IdentitySpec, Appearance, Array, Traits]:
    """Return the steered `spec`, its draft, and the draft's embedding and traits. Update `steering.cosines`.

    The real hair, ears and lighting add similarity to the person, which the cosines cancel.
    """
    for remaining_steps in reversed(range(steering.step_count)):
        draft = generator.create_draft(steered_spec := steering.steer_spec(spec))
        embedding, traits = scorer(generator, draft)
        if not remaining_steps:
            break
        errors = steering.measure_errors(embedding)
        if np.abs(errors).max() < _THRESHOLDS.steering_tolerance:
            break
        limits = steering.scale * _MIN_COSINE, steering.scale * _MAX_COSINE
        steering.cosines = np.clip(steering.cosines - steering.scale * errors, *limits)
    return steered_spec, draft, embedding, traits


def check_candidate(
    embedding: Array, rendered: Traits, expected: Traits, face: Face, constraints: IdentityConstraints, is_strict: bool
) -> bool:
    """Return whether `embedding` is unlike the real `face` and, if `is_strict`, `rendered` agrees with `expected`."""
    similarity, feminine_error = embedding @ face.features[0], abs(rendered.feminine - expected.feminine)
    # Hair and beard stay and can dominate the traits, so these are only preferences.
    misses_preference = (
        (constraints.traits is not None and feminine_error > _THRESHOLDS.max_feminine_error)
        or rendered.age < _THRESHOLDS.adult_age < expected.age
        or (face.track_features is not None and similarity > 0)  # other frames of the track will be more similar
    )
    return _is_stranger(embedding, face, is_strict) and not (is_strict and misses_preference)


def _check_child(embedding: Array, rendered: Traits, face: Face, is_strict: bool) -> bool:
    """Like `check_candidate`, for a child's face, for which a low cosine is only a preference."""
    misses_preference = (
        rendered.age > _THRESHOLDS.adult_age or embedding @ face.features[0] > _THRESHOLDS.max_child_similarity
    )
    return _is_stranger(embedding, face, is_strict=False) and not (is_strict and misses_preference)


def _is_stranger(embedding: Array, face: Face, is_strict: bool) -> bool:
    return bool(embedding @ face.features[0] < _THRESHOLDS.max_real_similarity) or (
        not is_strict and _compute_score(embedding, face.features[0]) < _THRESHOLDS.max_real_score
    )


def _compute_score(first: Array, second: Array) -> float:
    return float(get_comparator(STEERING_RECOGNIZER).score_pairs(first[None], second[None])[0, 0])


def _create_steering(info: GeneratorInfo, face: Face, constraints: IdentityConstraints) -> _Steering:
    is_steered = (
        (constraints.in_place or constraints.traits is not None)
        and constraints.aim == "stranger"
        and constraints.margin is None
        and info.uses_steering_space  # in another space each step costs a full diffusion run
    )
    cosine = info.steering_scale * (_INITIAL_COSINE if is_steered else _UNSTEERED_COSINE)
    cosine = _MIN_COSINE if constraints.aim == "opposite" else cosine
    cosine = cosine if constraints.margin is None else -constraints.margin
    rows = [(face.get_embedding(info.embedding_space), cosine, info.target_similarity * constraints.in_place, True)]
    if constraints.other_identities and info.uses_steering_space:
        mean = np.mean([identity.rendered for identity in constraints.other_identities], 0)
        portrait_cosine = 0 if constraints.traits is None else _PORTRAIT_CONTEXT_COSINE
        cosine = info.steering_scale * (portrait_cosine if constraints.is_for_portraits else _INITIAL_COSINE)
        rows.append((l2_normalize(mean), cosine, 0.0, not constraints.is_for_portraits))
    axes, cosines, targets, is_adjusted = map(np.array, zip(*rows, strict=True))
    is_child = info.draws_children and constraints.traits is not None and constraints.traits.age < MAX_CHILD_AGE
    step_count = _MAX_STEERING_STEPS if is_steered else 1
    return _Steering(axes, cosines, targets, is_adjusted, step_count, info.steering_scale, is_child)


def is_near_issued_face(embedding: Array, issued: Gallery[Any]) -> bool:
    """Return whether the search would reject a candidate with `embedding` for `issued` even in its last attempt."""
    return bool(_find_issued_matches(embedding, [issued], _MAX_ATTEMPTS))


def _find_issued_matches(embedding: Array, issued: Sequence[Gallery[Any]], attempt: int) -> list[Array]:
    margin = _THRESHOLDS.match_margin * max(1 - attempt / _STRICT_ATTEMPTS, _THRESHOLDS.min_margin_fraction)
    size = count if (count := sum(map(len, issued))) > _MAX_SMALL_GALLERY_SIZE else 1
    matches = (x.find_nearest_vector(embedding, _THRESHOLDS.match_similarity - margin, size) for x in issued)
    return [
        match
        for match in matches
        if match is not None
        and (attempt < _STRICT_ATTEMPTS or _compute_score(embedding, match) >= _THRESHOLDS.max_issued_score)
    ]
