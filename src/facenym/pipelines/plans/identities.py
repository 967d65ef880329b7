"""The virtual face of each person in a plan, which must be the same in every render."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from facenym.analysis.face import Face
from facenym.errors import UsageError
from facenym.pipelines.anonymization.assignment import IdentityAssigner
from facenym.pipelines.anonymization.plan import Assignment
from facenym.pipelines.options import normalize_context, normalize_text
from facenym.pipelines.plans.document import PlanDocument, PlanPerson, PlanTrack
from facenym.pipelines.plans.store import PlanStore
from facenym.vault.erasure import find_erased_identities, find_erased_people
from facenym.vault.records import IdentityVectors, Person
from facenym.vault.store import Vault

PLAN_COVER_REASON = "set in the plan"
FORGOTTEN_REASON = "the person has been forgotten"


def write_identity(store: PlanStore, track: PlanTrack, assignment: Assignment) -> None:
    """Bind the unenrolled identity of `assignment` to the view of `track`, unless the view has one."""
    assert assignment.release and assignment.vectors
    content = assignment.release.identity.encode() + b"\n" + assignment.vectors.to_bytes()
    store.add_record(_get_identity_name(track), content)


def write_name_link(store: PlanStore, person: Person) -> None:
    """Bind the name of `person` to their id, so that in this plan it never refers to a later holder of the name."""
    store.add_record(f"name {person.name}", person.id.encode())


def find_enrolled_id(store: PlanStore, vault: Vault, person: PlanPerson) -> str | None:
    """Return the vault id of `person`, who may have been forgotten since, or None if they are not enrolled.

    Raise UsageError if their `name` and `enrolled_id` disagree.
    """
    if person.name is None:
        return person.enrolled_id
    name = normalize_text(person.name, f"name of person {person.id}")
    linked_id, holder = (store.find_record(f"name {name}") or b"").decode() or None, vault.find_person(name)
    if holder and not linked_id:
        with suppress(UsageError):  # a read-only plan can still be rendered
            write_name_link(store, holder)
    if person.enrolled_id is None:
        return linked_id or (holder.id if holder else None)
    if person.enrolled_id not in (linked_id, holder and holder.id) and vault.find_person_by_id(person.enrolled_id):
        raise UsageError(f"person {person.id} of the plan is named {name!r}, but has another person's enrolled_id")
    return person.enrolled_id


def find_forgotten_people(store: PlanStore, vault: Vault, people: Iterable[PlanPerson]) -> dict[int, str]:
    """Return the vault id of each of `people` who has been forgotten, by their id in the plan."""
    ids = {x.id: enrolled_id for x in people if (enrolled_id := x.enrolled_id or find_enrolled_id(store, vault, x))}
    erased_ids = find_erased_people(vault.storage, ids.values())
    return {person_id: enrolled_id for person_id, enrolled_id in ids.items() if enrolled_id in erased_ids}


class PlanAssigner:
    """Turns the people of `document` into assignments. `load_face` returns a person's clearest view, if any."""

    def __init__(
        self,
        document: PlanDocument,
        store: PlanStore,
        vault: Vault,
        assigner: IdentityAssigner,
        context: str,
        load_face: Callable[[int], Face | None],
    ):
        self._document, self._store, self._vault, self._assigner = document, store, vault, assigner
        self._context, self._load_face = normalize_context(context), load_face
        self._issued_ids: set[str] | None = None

    def assign_person(self, person: PlanPerson) -> Assignment:
        """Return the assignment of `person`, with a new, unrecorded release. It never adds a person to the vault."""
        enrolled_id = find_enrolled_id(self._store, self._vault, person)
        enrolled = None if enrolled_id is None else self._vault.find_person_by_id(enrolled_id)
        if enrolled_id is not None and enrolled is None:
            return Assignment(cover_reason=FORGOTTEN_REASON)
        if person.action != "replace":
            return Assignment(is_kept=person.action != "cover", cover_reason=PLAN_COVER_REASON)
        if enrolled is None:
            return self._assign_unenrolled(person)
        if identity_id := self._vault.find_identity(enrolled, self._context):
            return self._assigner.create_assignment(identity_id, enrolled, None)
        face = self._load_face(person.id)
        return self._assigner.assign_identity(face, None, False, match=enrolled) if face else Assignment()

    def _assign_unenrolled(self, person: PlanPerson) -> Assignment:
        track = self._document.get_person_tracks(person.id)[0]
        if not (identity := self._read_identity(track)):
            if not (face := self._load_face(person.id)):
                return Assignment()
            issued_ids = self._load_issued_identities()
            if not (assignment := self._assigner.assign_identity(face, None, False, issued_ids)).release:
                return assignment
            issued_ids.add(assignment.release.identity)
            write_identity(self._store, track, assignment)
            identity = self._read_identity(track)  # a concurrent render may have written one first
        assert identity
        if find_erased_identities(self._vault.storage, [identity[0]]):
            return Assignment(cover_reason=FORGOTTEN_REASON)
        return self._assigner.create_assignment(identity[0], None, identity[1])

    def _load_issued_identities(self) -> set[str]:
        """Return the ids of the plan's unenrolled identities, after telling the assigner to avoid their faces."""
        if self._issued_ids is None:
            people_tracks = (self._document.get_person_tracks(person.id) for person in self._document.people)
            identities = dict(filter(None, (self._read_identity(tracks[0]) for tracks in people_tracks if tracks)))
            self._assigner.avoid_identities(identities.values())
            self._issued_ids = {*identities}
        return self._issued_ids

    def _read_identity(self, track: PlanTrack) -> tuple[str, IdentityVectors] | None:
        if (content := self._store.find_record(_get_identity_name(track))) is None:
            return None
        identity_id, vectors = content.split(b"\n", 1)
        return identity_id.decode(), IdentityVectors.from_bytes(vectors)


def _get_identity_name(track: PlanTrack) -> str:
    return f"identity {track.file} {track.face} {track.view_frame}"
