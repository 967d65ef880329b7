"""Routes for plans: analyze many files once, correct the result, and render it for each recipient."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Form, HTTPException, Response, UploadFile
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from facenym.api import Facenym
from facenym.media.image_encoding import encode_preview
from facenym.pipelines.plans.serialization import write_document
from facenym.server.job_routes import create_job_response
from facenym.server.models import Analysis, Choices, Delivery, Job, Photos
from facenym.server.plans.edit_requests import Edits, Revision, SetName
from facenym.server.plans.frames import PROXY_SIZE_PX, limit_size
from facenym.server.plans.media import render_preview
from facenym.server.plans.operations import SNAPSHOT_NAME
from facenym.server.plans.overview import FrameBox, Overview, list_frame_boxes
from facenym.server.plans.repository import MEDIA_DIRECTORY_NAME, PlanEntry, create_missing_plan_error
from facenym.server.plans.session import PlanSession
from facenym.server.service import AnonymizeKey, Service, SharedService, require_role
from facenym.server.uploads import UploadDirectory
from facenym.vault.access import ApiKey

router = APIRouter(prefix="/plans")
_MAX_FILE_COUNT = 900
"""Starlette parses forms of up to 1000 files."""
_MAX_PLAN_COUNT = 32
_MAX_FULL_SIZE_PX = 4096
_JPEG_RESPONSES: dict[int | str, Any] = {200: {"content": {"image/jpeg": {}}}}


class PlanUpload(Analysis, Photos):
    """The files of a plan, with the options of `facenym analyze`."""

    files: list[UploadFile] = Field(min_length=1, max_length=_MAX_FILE_COUNT)


class PlanSummary(BaseModel):
    """A plan and its jobs. `failed_files` has the cause for each upload that analysis left out."""

    id: str
    state: Literal["analyzing", "ready", "failed"]
    error: str | None
    modified: datetime
    is_local: bool
    file_names: list[str]
    failed_files: dict[str, str]
    proxy_progress: float
    jobs: list[Job] = Field(description="Without their faces, the oldest first.")


async def _get_entry(id: str, key: AnonymizeKey, service: SharedService) -> PlanEntry:
    if not (entry := service.plans.find_plan(id)) or entry.record.owner_id != key.id:
        raise create_missing_plan_error()
    return entry


_Entry = Annotated[PlanEntry, Depends(_get_entry)]


def _use_session(entry: _Entry) -> Iterator[PlanSession]:
    with entry.use_session() as session:
        yield session


_Session = Annotated[PlanSession, Depends(_use_session)]


def _create_summary(entry: PlanEntry, key: ApiKey, service: Service) -> PlanSummary:
    jobs = [job for job in service.jobs.list_jobs(key).values() if job.plan == entry.record.id]
    record, is_running = entry.record, any(job.state in ("waiting", "running") for job in jobs)
    state: Any = "ready" if record.is_analyzed else "analyzing" if is_running else "failed"
    return PlanSummary(
        id=record.id,
        state=state,
        error=(jobs and jobs[0].error) or "the analysis did not finish" if state == "failed" else None,
        modified=datetime.fromtimestamp(record.modified, UTC),
        is_local=entry.is_local,
        file_names=record.file_names,
        failed_files=record.failed_files,
        proxy_progress=entry.proxy_progress,
        jobs=[job.model_copy(update={"faces": [], "files": [replace(x, faces=()) for x in job.files]}) for job in jobs],
    )


@router.post("", status_code=202, response_model=Job)
async def analyze(
    form: Annotated[PlanUpload, Form(media_type="multipart/form-data")], key: AnonymizeKey, service: SharedService
) -> Response:
    """Create a plan of all `files`, and return the job that analyzes them. Its `plan` is the new plan's id."""
    choices = Choices(**form.model_dump(include={*Analysis.model_fields}))
    service.check_choices(choices, key)
    service.jobs.check_capacity()
    if len(service.plans.list_plans(key.id)) >= _MAX_PLAN_COUNT:
        raise HTTPException(409, f"a key may have {_MAX_PLAN_COUNT} plans; delete one first")

    def handle_request(nym: Facenym) -> Job:
        with UploadDirectory(service.spool) as photos, UploadDirectory(service.spool) as uploads:
            nym.run(choices.to_options(*form.save_photos(photos)))  # invalid options fail the request, and not the job
            file_names = uploads.save_named_uploads(form.files, MEDIA_DIRECTORY_NAME)
            entry = service.plans.create_plan(key.id, uploads.path, file_names)
            return service.jobs.submit_job(Job(verb="analyze", plan=entry.record.id), photos.path, key, choices)

    return create_job_response(await service.run_task(handle_request))


@router.get("")
def list_plans(key: AnonymizeKey, service: SharedService) -> list[PlanSummary]:
    """A key sees its own plans only, the most recently changed first."""
    return [_create_summary(entry, key, service) for entry in service.plans.list_plans(key.id)]


@router.get("/{id}")
def get_plan(entry: _Entry, key: AnonymizeKey, service: SharedService) -> PlanSummary:
    """Return the state of a plan and of its jobs."""
    return _create_summary(entry, key, service)


@router.delete("/{id}", status_code=204)
def delete_plan(entry: _Entry, service: SharedService) -> None:
    """Delete a plan with its uploads, jobs and outputs."""
    service.plans.delete_plan(entry)
    service.jobs.delete_obsolete_jobs()


@router.get("/{id}/overview")
def get_overview(session: _Session, key: AnonymizeKey) -> Overview:
    """Return the files, people, tracks, regions and frames to check."""
    return session.create_overview("trace" in key.roles)


@router.post("/{id}/edits")
def edit_plan(body: Edits, session: _Session, key: AnonymizeKey) -> Overview:
    """Apply edits, and save the plan."""
    if any(isinstance(edit, SetName) for edit in body.edits):
        require_role(key, "enroll")
    session.apply_edits(body.edits, body.revision)
    return get_overview(session, key)


@router.post("/{id}/undo")
def undo_edit(session: _Session, key: AnonymizeKey, body: Revision | None = None) -> Overview:
    """Return to the previous revision."""
    session.restore_revision(-1, body.revision if body else None)
    return get_overview(session, key)


@router.post("/{id}/redo")
def redo_edit(session: _Session, key: AnonymizeKey, body: Revision | None = None) -> Overview:
    """Return to the revision that was last undone."""
    session.restore_revision(1, body.revision if body else None)
    return get_overview(session, key)


@router.post("/{id}/renders", status_code=202, response_model=Job)
def render_plan(
    body: Delivery, entry: _Entry, session: _Session, key: AnonymizeKey, service: SharedService
) -> Response:
    """Render the current revision as a job, whatever is edited afterward. Its output is one file, or else a ZIP."""
    service.jobs.check_capacity()
    with UploadDirectory(service.spool) as uploads, session.lock_revision(body.revision) as revision:
        write_document(uploads.path / SNAPSHOT_NAME, session.plan.document)
        job = Job(verb="render", plan=entry.record.id, revision=revision, recipient=body.recipient)
        return create_job_response(service.jobs.submit_job(job, uploads.path, key, delivery=body))


@router.get("/{id}/files/{file_id}/frames/{frame}", response_class=Response, responses=_JPEG_RESPONSES)
async def get_frame(
    file_id: int,
    frame: int,
    session: _Session,
    service: SharedService,
    view: Literal["before", "after"] = "after",
    size: Literal["proxy", "full"] = "full",
) -> Response:
    """Return a frame of the source, or its preview under the current revision, which records no release."""
    file = session.media.get_file(file_id, frame)
    image = await run_in_threadpool(session.media.read_frame, file, frame, size == "proxy")
    if view == "after":
        image = await service.run_task(partial(render_preview, session.plan, file, frame, image))
    max_size_px = PROXY_SIZE_PX if size == "proxy" else _MAX_FULL_SIZE_PX
    content = await run_in_threadpool(lambda: encode_preview(limit_size(image, max_size_px)))
    return Response(content, media_type="image/jpeg")


@router.get("/{id}/files/{file_id}/frames/{frame}/boxes")
def get_frame_boxes(file_id: int, frame: int, session: _Session) -> list[FrameBox]:
    """Return the faces and regions of a frame."""
    return list_frame_boxes(session.plan, session.media.get_file(file_id, frame), frame)


@router.get("/{id}/files/{file_id}/frames/{frame}/thumbnail", response_class=Response, responses=_JPEG_RESPONSES)
def get_thumbnail(
    file_id: int, frame: int, session: _Session, track: int | None = None, region: int | None = None
) -> Response:
    """Return the source's pixels around one `track` or one `region` in a frame."""
    for item in get_frame_boxes(file_id, frame, session):
        if (item.track, item.region) == (track, region):
            content = session.media.get_thumbnail(session.media.get_file(file_id, frame), frame, item.box)
            return Response(content, media_type="image/jpeg")
    raise HTTPException(404, f"frame {frame} has no such track or region")
