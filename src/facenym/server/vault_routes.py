"""Routes for claims, people, releases and the log. Names are sent in bodies, because URLs end up in logs."""

import base64
import json
from typing import Annotated, Any

from fastapi import APIRouter, File, Form, Query, Response, UploadFile
from fastapi.responses import JSONResponse

from facenym.api import Facenym
from facenym.media.image_encoding import encode_image
from facenym.media.labels import SOURCE_TYPES
from facenym.ownership.tokens import Proof, Token
from facenym.pipelines.enrollment.offers import MAX_OFFERS
from facenym.pipelines.results import FaceResult, PersonResult, ReleaseResult
from facenym.pipelines.verification.claims import get_open_challenge
from facenym.server.models import (
    Choice,
    Context,
    Erasure,
    LogSearch,
    Made,
    Name,
    Named,
    Offered,
    PeopleSearch,
    Renaming,
    Revocation,
    Search,
    redact_faces,
)
from facenym.server.service import (
    AnonymizeKey,
    AnyKey,
    AuditKey,
    EnrollKey,
    SharedService,
    TraceKey,
    VerifyKey,
    require_role,
)
from facenym.server.uploads import UploadDirectory
from facenym.vault.access import ApiKey
from facenym.vault.audit_log import LogEntry
from facenym.vault.erasure_receipts import ReceiptVerification
from facenym.vault.log_verification import LogVerification
from facenym.vault.records import Challenge

router = APIRouter()
_Text = Annotated[str | None, Form(max_length=2**14)]


@router.get("/me")
async def me(key: AnyKey) -> ApiKey:
    """Return the API key's id, label and roles."""
    return key


@router.post("/challenges", status_code=201)
async def challenge(key: VerifyKey, service: SharedService) -> Challenge:
    """Create one-time moves for an owner to perform in a video."""
    return await service.run_task(Facenym.challenge)


@router.get("/challenges/{id}")
async def get_challenge(id: str, key: AnonymizeKey, service: SharedService) -> Challenge:
    """Return the moves of an open challenge, for the owner who answers it."""
    return await service.run_task(lambda nym: get_open_challenge(nym.vault, id))


@router.post("/verify")
async def verify(
    file: UploadFile,
    key: VerifyKey,
    service: SharedService,
    live: UploadFile | None = None,
    token: _Text = None,
    proof: _Text = None,
    challenge: Annotated[str | None, Form(pattern="^[0-9a-fA-F]{20}$")] = None,
) -> FaceResult:
    """Give the text of `token` with `live`, or that of `proof`."""
    # Parsing and serializing the client's text keeps it from being read as a file path.
    parsed_token, parsed_proof = Token.from_text(token) if token else None, Proof.from_text(proof) if proof else None
    token_id = parsed_token.id if parsed_token else parsed_proof.token if parsed_proof else ""
    withdraw_failure = service.rate_limiter.record_failure(key=key.id, token=token_id)

    def handle_request(nym: Facenym) -> FaceResult:
        with UploadDirectory(service.spool) as uploads:
            path, photo = uploads.save_upload(file, "upload"), live and uploads.save_upload(live, "live")
            texts = parsed_token.to_text() if parsed_token else None, parsed_proof.to_text() if parsed_proof else None
            return nym.verify(path, token=texts[0], live=photo or None, proof=texts[1], challenge=challenge)

    face = await service.run_task(handle_request)
    if face.verdict == "genuine":
        withdraw_failure()
    return redact_faces([face], key)[0]


@router.get("/people")
async def people(key: EnrollKey, service: SharedService) -> list[PersonResult]:
    """List the people in the vault."""
    return await service.run_task(Facenym.people)


@router.post("/people/search")
async def search_people(body: PeopleSearch, key: EnrollKey, service: SharedService) -> list[PersonResult]:
    """Return a page of the people in the vault, sorted by name."""
    return await service.run_task(lambda nym: nym.people(**body.model_dump()))


@router.post("/people")
async def enroll(
    name: Annotated[Name, Form()],
    photos: Annotated[list[UploadFile], File(max_length=50)],
    key: EnrollKey,
    service: SharedService,
    token: Annotated[bool, Form(description="Whether to issue a token, which ends any earlier one.")] = False,
) -> PersonResult:
    """Enroll a person from photos, or add photos to their template."""

    def handle_request(nym: Facenym) -> PersonResult:
        with UploadDirectory(service.spool) as uploads:
            return nym.enroll(
                name, [uploads.save_upload(x, f"photo-{index}") for index, x in enumerate(photos, 1)], token
            )

    return await service.run_task(handle_request)


@router.post("/people/offers")
async def offers(
    name: Annotated[Name, Form()],
    photo: UploadFile,
    key: EnrollKey,
    service: SharedService,
    context: Annotated[Context, Form()] = "",
    count: Annotated[int, Form(ge=1, le=MAX_OFFERS)] = 6,
) -> list[Offered]:
    """Virtual faces to choose from, for someone who has none in the context yet."""

    def handle_request(nym: Facenym) -> list[Offered]:
        with UploadDirectory(service.spool) as uploads:
            offered = nym.offer(name, uploads.save_upload(photo, "photo"), context, count)
        images = (base64.b64encode(encode_image(x.portrait, ".jpg", label=SOURCE_TYPES["portrait"])) for x in offered)
        return [
            Offered(ticket=x.ticket, media_type="image/jpeg", image=y.decode())
            for x, y in zip(offered, images, strict=True)
        ]

    return await service.run_task(handle_request)


@router.post("/people/choose")
async def choose(body: Choice, key: EnrollKey, service: SharedService) -> Made:
    """Give a person an offered face."""
    return Made(id=await service.run_task(lambda nym: nym.choose(body.name, body.ticket, body.context)))


@router.post("/people/upgrade")
async def upgrade(
    name: Annotated[Name, Form()],
    photo: UploadFile,
    key: EnrollKey,
    service: SharedService,
    context: Annotated[Context, Form()] = "",
) -> Made:
    """Give a person a new face of the generator inpaint. Their token and their earlier media stay valid."""

    def handle_request(nym: Facenym) -> Made:
        with UploadDirectory(service.spool) as uploads:
            return Made(id=nym.upgrade(name, uploads.save_upload(photo, "photo"), context))

    return await service.run_task(handle_request)


@router.post("/people/revoke")
async def revoke(body: Revocation, key: EnrollKey, service: SharedService) -> PersonResult:
    """Retire a person's virtual faces and token."""
    return await service.run_task(lambda nym: nym.revoke(body.name, body.token))


@router.post("/people/rename")
async def rename(body: Renaming, key: EnrollKey, service: SharedService) -> PersonResult:
    """Change a person's name. Their faces, tokens and releases stay valid."""
    return await service.run_task(lambda nym: nym.rename(body.name, body.new_name))


@router.post("/people/export", response_model=dict[str, Any])
async def export_person(body: Named, key: EnrollKey, service: SharedService) -> Response:
    """Return all that the vault holds about a person. That includes recipients, so it also needs the role trace."""
    require_role(key, "trace")
    # FastAPI's encoder fails on the surrogates that stand for the undecodable bytes of a path.
    content = await service.run_task(lambda nym: json.dumps(nym.export_person(body.name)))
    return Response(content, media_type="application/json")


@router.post("/people/erasure")
async def describe_erasure(body: Named, key: EnrollKey, service: SharedService) -> dict[str, Any]:
    """Return what forgetting a person would erase and retain."""
    return await service.run_task(lambda nym: nym.describe_erasure(body.name))


@router.post("/people/forget", status_code=204, responses={200: {"description": "The signed receipt."}})
async def forget(body: Erasure, key: EnrollKey, service: SharedService) -> Response:
    """Erase a person, and the plans, jobs and streams that show them."""

    def handle_request(nym: Facenym) -> Response:
        receipt = nym.forget(body.name)
        service.delete_obsolete_data()
        return JSONResponse(receipt) if body.receipt else Response(status_code=204)

    return await service.run_task(handle_request)


@router.get("/releases")
async def releases(
    key: TraceKey,
    service: SharedService,
    count: Annotated[int, Query(ge=1, le=1000)] = 100,
    before: Annotated[str | None, Query(pattern="^[0-9a-f]{20}$")] = None,
) -> list[ReleaseResult]:
    """The newest first. `before` is the last id of the page before."""
    return await service.run_task(lambda nym: nym.releases(None, count, before))


@router.post("/releases/search")
async def releases_of(body: Search, key: TraceKey, service: SharedService) -> list[ReleaseResult]:
    """Return the releases that match all filters, the newest first."""
    return await service.run_task(lambda nym: nym.releases(**body.model_dump()))


@router.get("/log")
def log(
    key: AuditKey,
    service: SharedService,
    count: Annotated[int, Query(ge=1, le=1000)] = 100,
    before: Annotated[int | None, Query(ge=0, lt=2**31)] = None,
) -> list[LogEntry]:
    """Who did what to which subject, through the commands, the library or the service. The newest first."""
    return service.vault.log.list_entries(count, before)


@router.post("/log/search")
async def search_log(body: LogSearch, key: AuditKey, service: SharedService) -> list[LogEntry]:
    """Return the entries that match all filters, the newest first. A `name` also needs the role trace."""
    if body.name:
        require_role(key, "trace")
    return await service.run_task(lambda nym: nym.log(**body.model_dump()))


@router.get("/log/verification")
async def verify_log(
    key: AuditKey, service: SharedService, anchor: Annotated[str | None, Query(max_length=200)] = None
) -> LogVerification:
    """Verify the hash chain: it is intact if `problem` is null. It must contain the earlier hash `anchor`."""
    return await service.run_task(lambda nym: nym.verify_log(anchor=anchor))


@router.get("/log/export", response_class=Response, responses={200: {"content": {"application/jsonl": {}}}})
async def export_log(key: AuditKey, service: SharedService) -> Response:
    """Return the whole log as signed JSON lines."""

    def handle_request(nym: Facenym) -> bytes:
        with UploadDirectory(service.spool) as directory:
            nym.export_log(path := directory.path / "log.jsonl")
            return path.read_bytes()

    return Response(await service.run_task(handle_request), media_type="application/jsonl")


@router.post("/receipts/verification")
async def verify_receipt(receipt: dict[str, Any], key: AuditKey, service: SharedService) -> ReceiptVerification:
    """Verify that this vault signed a receipt, and that its subject is still erased."""
    return await service.run_task(lambda nym: nym.verify_receipt(receipt))
