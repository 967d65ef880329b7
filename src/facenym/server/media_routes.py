"""Routes for anonymizing and tracing: photos in the request, videos as jobs, and a webcam frame by frame."""

import base64
import time
from typing import Annotated

from fastapi import APIRouter, Form, Header, HTTPException, Response, UploadFile
from fastapi.exceptions import RequestValidationError
from pydantic import Field, TypeAdapter, ValidationError

from facenym.api import Facenym
from facenym.errors import InputError
from facenym.media.formats import is_video
from facenym.media.image_encoding import encode_image
from facenym.media.images import IMAGE_FORMATS, read_image
from facenym.media.labels import SOURCE_TYPES
from facenym.pipelines.options import Pick
from facenym.server.admission import create_overload_error
from facenym.server.job_routes import JOB_RESPONSES, MEDIA_RESPONSES, create_job_response
from facenym.server.models import Anonymized, Choices, Faces, Job, Made, Photos
from facenym.server.operations import anonymize_upload, trace_upload
from facenym.server.service import STREAM_TIMEOUT_S, AnonymizeKey, SharedService, Stream, TraceKey, require_role
from facenym.server.uploads import UploadDirectory
from facenym.vault.encrypted_database import generate_id

router = APIRouter()
_PICKS = TypeAdapter(list[Pick])
_MAX_STREAM_COUNT = 8
_MAX_FRAME_PIXEL_COUNT = 1920 * 1080


class _Upload(Choices, Photos):
    file: UploadFile
    picks: str = Field(default="[]", max_length=50_000, description='JSON, as [{"x": 10, "y": 20, "name": null}].')


@router.post("/anonymize", response_model=Anonymized, responses={200: {"content": {"image/*": {}}}, **JOB_RESPONSES})
async def anonymize(
    form: Annotated[_Upload, Form(media_type="multipart/form-data")],
    key: AnonymizeKey,
    service: SharedService,
    accept: Annotated[str, Header()] = "",
) -> Response | Anonymized:
    """With `Accept: image/*`, a photo's response is the image alone. Naming a face needs the role enroll."""
    try:
        picks = _PICKS.validate_json(form.picks)
    except ValidationError as error:
        raise RequestValidationError([x | {"loc": ("body", "picks")} for x in error.errors()]) from error
    service.check_choices(form, key)
    if any(pick.name is not None for pick in picks):
        require_role(key, "enroll")

    def handle_request(nym: Facenym) -> Response | Anonymized:
        with UploadDirectory(service.spool) as uploads:
            file = uploads.save_upload(form.file, "upload")
            options = form.to_options(*form.save_photos(uploads), picks)
            if is_video(file) and not picks:
                nym.run(options)  # invalid options fail the request, and not the job
                choices = Choices(**form.model_dump(include={*Choices.model_fields}))
                return create_job_response(service.jobs.submit_job(Job(verb="anonymize"), uploads.path, key, choices))
            output, faces = anonymize_upload(nym, key, file, options)
            content, media_type = output.read_bytes(), f"image/{IMAGE_FORMATS[output.suffix].lower()}"
        if accept.startswith("image/"):
            return Response(content, media_type=media_type)
        return Anonymized(faces=faces, media_type=media_type, image=base64.b64encode(content).decode())

    return await service.run_task(handle_request)


@router.post("/trace", response_model=Faces, responses=JOB_RESPONSES)
async def trace(file: UploadFile, key: TraceKey, service: SharedService) -> Response | Faces:
    """Return the release of each face. A video becomes a job."""

    def handle_request(nym: Facenym) -> Response | Faces:
        with UploadDirectory(service.spool) as uploads:
            if is_video(path := uploads.save_upload(file, "upload")):
                return create_job_response(service.jobs.submit_job(Job(verb="trace"), uploads.path, key))
            return Faces(faces=trace_upload(nym, key, path))

    return await service.run_task(handle_request)


@router.post("/streams", status_code=201)
async def open_stream(choices: Choices, key: AnonymizeKey, service: SharedService) -> Made:
    """For a webcam. It ends after a minute with no frame."""
    service.check_choices(choices, key)
    worker = service.select_worker()
    live = await worker.run_task(lambda nym: nym.stream(choices.to_options()))
    if len(service.streams) >= _MAX_STREAM_COUNT:
        raise create_overload_error("too many streams are open", STREAM_TIMEOUT_S)
    service.streams[stream_id := generate_id()] = Stream(key.id, worker, live, SOURCE_TYPES[choices.mode])
    return Made(id=stream_id)


@router.post("/streams/{id}", response_class=Response, responses=MEDIA_RESPONSES)
async def frame(id: str, file: UploadFile, key: AnonymizeKey, service: SharedService) -> Response:
    """Anonymize the next frame, and return it as a JPEG."""
    if not (stream := service.streams.get(id)) or stream.owner_id != key.id:
        raise HTTPException(404, "there is no such stream")
    stream.last_used_time = frame_time = time.monotonic()

    def handle_request(_: Facenym) -> bytes:
        with UploadDirectory(service.spool) as uploads:
            pixels = read_image(uploads.save_upload(file, "upload")).pixels
        if pixels.size > 3 * _MAX_FRAME_PIXEL_COUNT:
            raise InputError("a frame may have 1920 x 1080 pixels at most")
        result = stream.live.anonymize(pixels, frame_time)
        stream.identity_ids |= {face.identity for face in result.faces if face.identity}
        return encode_image(result.image, ".jpg", label=stream.source_type)

    return Response(await stream.worker.run_task(handle_request), media_type="image/jpeg")


@router.delete("/streams/{id}", status_code=204)
async def close_stream(id: str, key: AnonymizeKey, service: SharedService) -> None:
    """End a stream."""
    if (stream := service.streams.get(id)) and stream.owner_id == key.id:
        service.streams.pop(id, None)
