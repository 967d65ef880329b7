"""Giving a person whose face the mesh generator draws a new one from the inpainting generator."""

from facenym.analysis.face import Face
from facenym.errors import InputError, UsageError
from facenym.generators.registry import GENERATORS, GeneratorRegistry
from facenym.identity.seeds import create_identity_rng
from facenym.pipelines.enrollment.identity_search import create_person_constraints, search_identity
from facenym.pipelines.enrollment.person_index import PersonIndex
from facenym.pipelines.threads import limit_blas_threads
from facenym.vault.records import Person
from facenym.vault.store import Vault


@limit_blas_threads
def upgrade_identity(
    generators: GeneratorRegistry, vault: Vault, person_index: PersonIndex, person: Person, face: Face, context: str
) -> str:
    """Issue `person` an inpainted identity in `context`, fitted to their real `face`, and return its id.

    Their earlier releases and their token stay valid.
    """
    if (old_id := vault.find_identity(person, context)) is None:
        raise UsageError("this person has no face in this context yet; their first one will be inpainted")
    if vault.get_appearance(old_id).latent:
        raise UsageError("this person's face in this context is already inpainted")
    match = person_index.identify_faces([face]).get(face)
    if person.template and (match is None or match.id != person.id):
        raise InputError(f"the photo's main face is not recognized as {person.name}")
    constraints = create_person_constraints(vault, person, face)
    rng = create_identity_rng(vault.key.derive_subkey("identity"), old_id.encode(), context, person.version)
    generator, issued = generators.get_generator("inpaint"), person_index.get_issued_faces(context)
    vectors, appearance = search_identity(generator, GENERATORS["inpaint"], face, constraints, rng, [issued])
    return vault.add_identity(person, context, vectors, generator.upscale_appearance(appearance), replaces=old_id)
