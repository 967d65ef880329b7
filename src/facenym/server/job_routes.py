"""Routes for following, downloading and deleting jobs."""

from pathlib import Path
from typing import Any

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import FileResponse

from facenym.server.models import DownloadLink, Job
from facenym.server.service import AnyKey, SharedService

router, public_router = APIRouter(), APIRouter()
JOB_RESPONSES: dict[int | str, Any] = {202: {"model": Job, "description": "It is a video, and has become a job."}}
MEDIA_RESPONSES: dict[int | str, Any] = {200: {"content": {"image/*": {}, "video/*": {}, "application/zip": {}}}}


def create_job_response(job: Job) -> Response:
    """Return 202 with `job` and its location."""
    return Response(job.model_dump_json(), 202, {"Location": f"/v1/jobs/{job.id}"}, "application/json")


@router.get("/jobs")
async def jobs(key: AnyKey, service: SharedService) -> list[Job]:
    """A key sees its own jobs only."""
    return [*service.jobs.list_jobs(key).values()]


@router.get("/jobs/{id}")
async def job(id: str, key: AnyKey, service: SharedService) -> Job:
    """Return the state of one of the key's jobs."""
    if not (own_job := service.jobs.list_jobs(key).get(id)):
        raise HTTPException(404, "there is no such job")
    return own_job


async def _get_output(job_id: str, key: AnyKey, service: SharedService) -> tuple[Path, str]:
    own_job = await job(job_id, key, service)
    if not (path := service.jobs.find_output(job_id)):
        raise HTTPException(404, "this job has no output")
    return path, own_job.download_name or "anonymized" + path.suffix


@router.get("/jobs/{id}/output", response_class=FileResponse, responses=MEDIA_RESPONSES)
async def output(id: str, key: AnyKey, service: SharedService) -> FileResponse:
    """Download the output of a finished job."""
    path, file_name = await _get_output(id, key, service)
    return FileResponse(path, filename=file_name)


@router.post("/jobs/{id}/link", status_code=201)
async def create_download_link(id: str, key: AnyKey, service: SharedService) -> DownloadLink:
    """Return a URL that gives the job's output once, within a minute, without an API key."""
    return DownloadLink(url=f"/downloads/{service.download_links.create_token(*await _get_output(id, key, service))}")


@public_router.get("/downloads/{token}", response_class=FileResponse, responses=MEDIA_RESPONSES)
async def download(token: str, service: SharedService) -> FileResponse:
    """Download the output of a job by its link."""
    if not (link := service.download_links.redeem_token(token)):
        raise HTTPException(404, "this download link has been used or has expired")
    return FileResponse(link[0], filename=link[1])


@router.delete("/jobs/{id}", status_code=204)
async def cancel(id: str, key: AnyKey, service: SharedService) -> None:
    """Cancel a job, or delete one that has ended, with its output."""
    service.jobs.cancel_job((await job(id, key, service)).id)
