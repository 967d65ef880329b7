"""The library's entry point. It creates the components, and passes them to the pipelines."""

import os
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from facenym.analysis.analyzer import FaceAnalyzer
from facenym.errors import UsageError
from facenym.generators.registry import GeneratorRegistry
from facenym.media.paths import Paths, as_paths
from facenym.models.registry import DEFAULT_DETECTOR, DEFAULT_RECOGNIZER
from facenym.pipelines.accountability import create_trace_logger, log_trace, log_verification, save_document
from facenym.pipelines.anonymization.appearances import AppearanceCache
from facenym.pipelines.anonymization.assignment import IdentityAssigner
from facenym.pipelines.anonymization.planning import Planner
from facenym.pipelines.anonymization.renderer import FrameRenderer
from facenym.pipelines.anonymization.run import Run
from facenym.pipelines.anonymization.selection import FaceSelector
from facenym.pipelines.batch.executors import BatchExecutor, RunFactory
from facenym.pipelines.batch.runner import anonymize_files, trace_files
from facenym.pipelines.batch.seeded_assigner import SeededAssigner
from facenym.pipelines.datasets.arrays import BatchAnonymizer
from facenym.pipelines.enrollment.offers import Offer, accept_offer, create_offers
from facenym.pipelines.enrollment.person_index import PersonIndex
from facenym.pipelines.enrollment.templates import enroll_person
from facenym.pipelines.enrollment.upgrade import upgrade_identity
from facenym.pipelines.options import Options, normalize_context, normalize_text
from facenym.pipelines.results import (
    FaceResult,
    FileProgressCallback,
    FileResult,
    ImageResult,
    LiveResult,
    PersonResult,
    ProgressFractionCallback,
)
from facenym.pipelines.subjects import load_subject
from facenym.pipelines.tracing.image import trace_image
from facenym.pipelines.tracing.matcher import ReleaseMatcher
from facenym.pipelines.verification.claims import create_challenge, issue_token
from facenym.types import Image
from facenym.vault.actors import Actor, ContextExecutor, get_actor, set_actor
from facenym.vault.database import Database
from facenym.vault.erasure_receipts import (
    ReceiptVerification,
    read_receipt_tombstone,
    recreate_receipt,
    verify_vault_receipt,
)
from facenym.vault.keyfile import KeyFile, Passphrase
from facenym.vault.log_verification import LogVerification, export_log, verify_vault_log
from facenym.vault.records import Challenge, Person
from facenym.vault.signing import Document, get_public_key
from facenym.vault.store import Vault
from facenym.vault_reader import VaultReader
from facenym.watermark.watermarker import Watermarker

if TYPE_CHECKING:
    from facenym.pipelines.anonymization.live import Live
    from facenym.pipelines.plans.stored_plan import StoredPlan

type File = str | Path


class Facenym(VaultReader):
    """A vault and the models that work on it. Keep one for many images, and use it from one thread at a time.

    `vault` is a directory or a database URL. It and `key_file` default to FACENYM_VAULT and FACENYM_KEY_FILE, then to
    the user's data and config directories. `passphrase` defaults to FACENYM_PASSPHRASE. Enrolling or anonymizing
    creates a missing vault and key; methods that need existing data raise VaultError instead.
    """

    def __init__(
        self,
        vault: str | Path | Vault | None = None,
        key_file: str | Path | None = None,
        *,
        detector: str = DEFAULT_DETECTOR,
        recogniser: str = DEFAULT_RECOGNIZER,
        passphrase: Passphrase = None,
    ):
        super().__init__(vault, key_file, passphrase)
        vault = self._vault
        self.analyzer = analyzer = FaceAnalyzer(detector, recogniser)
        self.generators = GeneratorRegistry(analyzer.refit_mesh, lambda name: analyzer.get_recognizer(name).embed)
        self.watermarker = Watermarker(lambda: [key.derive_subkey("watermark") for key in vault.storage.keys])
        self.person_index = PersonIndex(analyzer, vault)
        self._appearances = AppearanceCache(vault, self.generators)
        self._executor = ContextExecutor(1, "facenym")

    @property
    def matcher(self) -> ReleaseMatcher:
        """What tracing and verification match faces with. The vault must exist."""
        return ReleaseMatcher(self.analyzer, self.generators, self.watermarker, self.require_vault())

    def load_models(self) -> None:
        """Load and compile what a frame needs, so that the first frame does not wait for it."""
        self.generators.get_mesh_generator().warm_up()
        self.analyzer.warm_up()
        self.analyzer.load_recognizers()
        _ = self.watermarker.carriers

    def enroll(self, name: str, photos: Paths, token: File | bool = False) -> PersonResult:
        """Enroll `name` from `photos`, or add them to an enrolled person.

        `token` is a new file for their token; with True, only the result has it. It retires their earlier token.
        """
        token_path = _check_new_file(token)
        person = enroll_person(self.analyzer, self.vault, self.person_index, name, as_paths(photos))
        return self._create_person_result(person, bool(token), token_path)

    def revoke(self, name: str, token: File | bool = False) -> PersonResult:
        """Retire the virtual faces and the token of `name`, who gets new faces. `token` is as in `enroll`."""
        token_path = _check_new_file(token)
        person = self.require_vault().revoke_person(normalize_text(name, "name"))
        return self._create_person_result(person, bool(token), token_path)

    def forget(self, name: str, receipt: File | None = None) -> Document:
        """Erase `name` with their template, tokens and faces permanently. Their releases still trace, to nobody.

        Return the signed receipt as JSON-compatible data, and write it to the new file `receipt` if given.
        """
        erase = partial(self.require_vault().forget_person, normalize_text(name, "name"))
        document = save_document(erase, _check_new_file(receipt or False))
        self.person_index.clear()
        return document

    def describe_erasure(self, name: str) -> Document:
        """Return what `forget(name)` would erase and retain, and the number of backups that hold the person."""
        return self.require_vault().describe_erasure(normalize_text(name, "name"))

    def recreate_receipt(self, subject: str, file: File | None = None) -> Document:
        """Return the receipt of the earlier erasure of `subject`, and write it to the new `file` if given."""
        create_receipt = partial(recreate_receipt, self.require_vault().storage, subject)
        return save_document(create_receipt, _check_new_file(file or False))

    def verify_receipt(self, receipt: File | Document) -> ReceiptVerification:
        """Verify that this vault signed `receipt`, a file or its data, and that its subject is still erased."""
        return verify_vault_receipt(self.require_vault().storage, receipt)

    def export_person(self, name: str, file: File | None = None) -> Document:
        """Return all that is held about `name` as JSON-compatible data, and write it to the new `file` if given."""
        export = partial(self.require_vault().export_person, normalize_text(name, "name"))
        return save_document(export, _check_new_file(file or False))

    def verify_log(self, file: File | None = None, anchor: str | None = None) -> LogVerification:
        """Verify the audit log, or its export `file`. `anchor` is a hash noted earlier that it must contain."""
        return verify_vault_log(self.require_vault().storage, _to_path(file), anchor)

    def export_log(self, file: File) -> LogVerification:
        """Write the audit log to the new `file` as signed JSON lines, and return its verification."""
        _check_new_file(file)
        return export_log(self.require_vault().storage, Path(file))

    def list_public_keys(self) -> list[str]:
        """Return the public keys that verify receipts and exports, the current one first."""
        return [*map(get_public_key, self.require_vault().storage.keys)]

    def rename(self, name: str, new_name: str) -> PersonResult:
        """Change `name` to the unused `new_name`. The person's faces, tokens and releases stay valid."""
        names = normalize_text(name, "name"), normalize_text(new_name, "name")
        return self._create_person_result(self.require_vault().rename_person(*names))

    def offer(self, name: str, photo: File, context: str = "", count: int = 6) -> list[Offer]:
        """Return `count` faces, fitted to `photo`, from which `name` can choose their first face in `context`."""
        person = self._get_person(name)
        dependencies = self.analyzer, self.generators, self._vault, self.person_index
        return create_offers(*dependencies, person, photo, normalize_context(context), count)

    def choose(self, name: str, ticket: str, context: str = "") -> str:
        """Give `name` the offered face in `ticket` for `context`, and return its identity's id."""
        return accept_offer(self.generators, self._vault, self._get_person(name), ticket, normalize_context(context))

    def upgrade(self, name: str, photo: File, context: str = "") -> str:
        """Give `name` a new, inpainted face in `context`, fitted to `photo`, and return its identity's id."""
        person, face = self._get_person(name), load_subject(self.analyzer, photo)
        dependencies = self.generators, self._vault, self.person_index
        return upgrade_identity(*dependencies, person, face, normalize_context(context))

    def analyze(
        self,
        inputs: Paths,
        plan: str | PathLike[str],
        options: Options | None = None,
        progress: FileProgressCallback | None = None,
        advance: ProgressFractionCallback = lambda _: None,
    ) -> list[FileResult]:
        """Find the people in `inputs`, and write the JSON file `plan` for `Options.plan`. A failed file is left out.

        Each result lists the tracks of its file, with the verdict that the plan intends.
        """
        from facenym.pipelines.plans.analysis import analyze_media  # Pydantic and PyAV are slow to load

        return analyze_media(self.run(options), as_paths(inputs), Path(plan), progress, advance)

    def open_plan(self, plan: str | PathLike[str]) -> StoredPlan:
        """Open the file `plan`, which `analyze` wrote with this vault, to inspect or edit it."""
        from facenym.pipelines.plans.stored_plan import StoredPlan

        return StoredPlan(Path(plan), self.require_vault())

    def preview_frame(self, plan: StoredPlan, file_id: int, frame: int, image: Image | None = None) -> Image:
        """Return `frame` of `file_id` as `plan` now renders it. `image` is that frame, if it is already decoded.

        No release is recorded, so the result does not trace.
        """
        from facenym.pipelines.plans.rendering import StoredFile

        stored_file = StoredFile(self.run(plan.apply_settings(Options())), plan, plan.document.get_file(file_id))
        return stored_file.preview_frame(frame, image)

    def anonymize(
        self,
        inputs: Paths,
        output: str | PathLike[str] | None = None,
        options: Options | None = None,
        progress: FileProgressCallback | None = None,
        advance: ProgressFractionCallback = lambda _: None,
        *,
        workers: int | BatchExecutor | None = None,
    ) -> list[FileResult]:
        """Anonymize the files and directories `inputs` as one run. A failed file has an `error`, and does not raise.

        `workers` is a number of processes, or `Ray(address)`. By default many photos get one process per core.
        With `Options.plan`, an empty `inputs` stands for those that were analyzed.
        """
        if options and options.plan is not None:
            plan = self.open_plan(options.plan)
            inputs, options = as_paths(inputs) or plan.list_inputs(), plan.apply_settings(options)
        run, create_worker_run = self.run(options), self._create_run_factory()
        return anonymize_files(run, create_worker_run, as_paths(inputs), _to_path(output), progress, advance, workers)

    def anonymize_image(self, image: Image, options: Options | None = None) -> ImageResult:
        """Anonymize one (H, W, 3) RGB uint8 `image`, which is not modified."""
        return self.run(options).anonymize(image)

    def batch(self, options: Options | None = None) -> BatchAnonymizer:
        """Start a run over batches of arrays, which the worker processes of a data pipeline can share."""
        return BatchAnonymizer(self.run, self._create_run_factory(), options or Options())

    def run(self, options: Options | None = None, run_secret: bytes | None = None) -> Run:
        """Start a run, in which an unenrolled person keeps one face. The workers of one run share a `run_secret`."""
        options, analyzer, credentials = options or Options(), self.analyzer, None
        assigner_class = IdentityAssigner if options.seed is None else SeededAssigner
        assigner = assigner_class(analyzer, self.generators, self.vault, self.person_index, options, run_secret)
        planner = Planner(analyzer, assigner, FaceSelector(analyzer, self._vault, options), self._executor, options)
        if options.c2pa is not None:
            from facenym.media.credentials import C2paSigner  # X.509 is slow to load

            credentials = C2paSigner(Path(options.c2pa))

        def create_renderer() -> FrameRenderer:
            return FrameRenderer(
                options.mode, self.generators, self._appearances, self.watermarker, analyzer.parse_face
            )

        return Run(
            options,
            analyzer,
            self._vault,
            assigner,
            planner,
            create_renderer,
            self._executor,
            self.load_models,
            credentials,
        )

    def stream(self, options: Options | None = None) -> Live:
        """Start a run for live frames of your own, whose faces are tracked from one frame to the next."""
        from facenym.pipelines.anonymization.live import Live  # PyAV is slow to load

        run = self.run(options)
        run.options.reject_options(("c2pa", "end"), "for Facenym.live only, not for frames of your own")
        return Live(run)

    def live(
        self,
        source: str | int | PathLike[str] = 0,
        output: str | PathLike[str] | None = None,
        options: Options | None = None,
        *,
        preview: Callable[[str], None] | None = None,
        virtual_camera: bool = False,
    ) -> LiveResult:
        """Anonymize the camera or stream `source` until it ends, or Ctrl-C. `preview` is given the URL of a page."""
        from facenym.pipelines.anonymization.broadcast import run_broadcast

        return run_broadcast(self.run(options), str(source), _to_path(output), preview, virtual_camera)

    def trace(
        self,
        inputs: Paths,
        progress: FileProgressCallback | None = None,
        advance: ProgressFractionCallback = lambda _: None,
    ) -> list[FileResult]:
        """Return the release of each face in the files and directories `inputs`."""
        return trace_files(self.matcher, as_paths(inputs), create_trace_logger(self._vault, progress), advance)

    def trace_image(self, image: Image) -> tuple[FaceResult, ...]:
        """Return the release of each face in the (H, W, 3) RGB uint8 `image`, the main face first."""
        faces = trace_image(self.matcher, image)
        log_trace(self._vault, faces)
        return faces

    def challenge(self) -> Challenge:
        """Return one-time moves for an owner to perform in a video."""
        return create_challenge(self.require_vault())

    def verify(
        self,
        file: File,
        *,
        token: File | None = None,
        live: File | None = None,
        proof: File | None = None,
        challenge: str | None = None,
    ) -> FaceResult:
        """Judge a claim to the main face of `file`, by `token` and the photo `live`, or by `proof`.

        A token or proof is a file or its text. `challenge` is the id of the challenge that the video answers.
        """
        from facenym.pipelines.verification.verifier import verify_file

        verify = partial(verify_file, self.matcher, Path(file), live=live, challenge=challenge)
        return log_verification(self._vault, verify, Path(file), token, proof)

    def rotate_key(self) -> None:
        """Encrypt the vault under a new key, which watermarks all media from now on. Old media still traces."""
        self.require_vault().rotate_key()

    def set_passphrase(self, passphrase: str | None) -> None:
        """Encrypt the key file with `passphrase`, or with None decrypt it."""
        key_file = self.vault.storage.key_file
        keys, key_file.passphrase = key_file.read(), passphrase
        key_file.write(keys)
        self._vault.log.record_action("set_passphrase", locked=bool(passphrase))

    def backup(self, file: File, passphrase: str) -> None:
        """Write the vault and its keys to the new `file`, encrypted with `passphrase`."""
        from facenym.vault.backup import write_backup

        _check_new_file(file)
        write_backup(self.require_vault().storage, Path(file), passphrase)

    def close(self) -> None:
        """Finish the background work, and close the vault."""
        self._executor.shutdown()
        super().close()

    def _create_run_factory(self) -> RunFactory:
        storage = self.vault.storage
        vault_arguments = storage.database.location, storage.key_file.path.absolute(), storage.key_file.passphrase
        return partial(_create_worker_run, get_actor(), vault_arguments, *self.analyzer.model_names)

    def _create_person_result(self, person: Person, with_token: bool = False, path: Path | None = None) -> PersonResult:
        token = issue_token(self._vault, person, path) if with_token else None
        return PersonResult(person.name, person.template.photo_count if person.template else 0, token)


def restore(
    file: File,
    passphrase: str,
    vault: str | Path | None = None,
    key_file: str | Path | None = None,
    key_passphrase: Passphrase = None,
    receipts: Iterable[File | Document] = (),
) -> int:
    """Restore the backup `file` into a `vault` that is new or still empty, and its keys into `key_file`.

    People who were forgotten later are left out, and their number is returned. `receipts` name those whose erasure is
    not recorded on this machine.
    """
    from facenym.vault.backup import restore_backup

    tombstones = [*map(read_receipt_tombstone, receipts)]
    with closing(Database(vault)) as database:
        return restore_backup(Path(file), passphrase, database, KeyFile(key_file, key_passphrase), tombstones)


def _create_worker_run(
    actor: Actor,
    vault_arguments: tuple[str, Path, str | None],
    detector: str,
    recognizer: str,
    options: Options,
    run_secret: bytes,
) -> Run:
    """Runs in a worker process, which reads the key from its own machine."""
    set_actor(actor)
    return Facenym(Vault(*vault_arguments), detector=detector, recogniser=recognizer).run(options, run_secret)


def _to_path(path: str | PathLike[str] | None) -> Path | None:
    return None if path is None else Path(path)


def _check_new_file(path: File | bool) -> Path | None:
    if not isinstance(path, bool) and os.path.lexists(path):
        raise UsageError(f"{path} already exists, and is never overwritten; give another name")
    return None if isinstance(path, bool) else Path(path)
