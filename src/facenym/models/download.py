"""Model downloads, which are the package's only use of the network."""

import logging
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from platformdirs import user_cache_path

from facenym.errors import ModelError
from facenym.models.registry import MODELS, OVERRIDE_VARIABLES, HubFile, MediaPipeWheel, Model, compute_file_digest

log = logging.getLogger(__name__)

# The last release that bundles the models. It is never installed, so one wheel serves every platform.
_PIP_DOWNLOAD = "download --no-deps --only-binary=:all: --platform=manylinux_2_28_x86_64 --python-version=3.11"
_REQUIREMENT = "mediapipe==0.10.21 --hash=sha256:05dc4a9e593655a79558d05d6227d31018c2537a4bd3362b51e230cf22aecfe3"


def get_model_directory() -> Path:
    """Return the download directory: FACENYM_MODELS, or else the user's cache."""
    return Path(os.environ.get("FACENYM_MODELS") or user_cache_path("facenym") / "models").expanduser()


def get_local_path(model: Model) -> Path:
    """Return the path of the file of `model`, which may not have been downloaded yet."""
    match model.source:
        case HubFile(repo_id, filename):
            return _resolve_repository(repo_id)[1] / filename
        case MediaPipeWheel(member):
            return get_model_directory() / Path(member).name
    return model.source


def fetch_model(model: Model) -> Path:
    """Return the path of the file of `model`, downloaded if missing. Raise ModelError if its SHA-256 differs."""
    path = get_local_path(model)
    if not path.exists():
        match model.source:
            case HubFile(repo_id, filename):
                fetch_repository(repo_id, [filename])
            case MediaPipeWheel():
                _download_mediapipe_models()
            case _:
                raise ModelError(f"{path}: the model file is missing")
    if model.sha256 and compute_file_digest(path) != model.sha256:
        raise ModelError(f"{path}: wrong SHA-256 for {model.name}; delete the file, then fetch or install it again")
    return path


def _resolve_repository(repo_id: str) -> tuple[str | None, Path]:
    """Return the repository that overrides or equals `repo_id`, or None for a local copy, and its directory."""
    name = os.environ.get(OVERRIDE_VARIABLES.get(repo_id, "")) or repo_id
    if name != repo_id and (Path(name).expanduser().is_dir() or name.count("/") != 1 or name[0] in "./~"):
        return None, Path(name).expanduser()
    return name, get_model_directory() / name


def fetch_repository(repo_id: str, filenames: Sequence[str]) -> Path:
    """Return a directory with `filenames` of the Hugging Face repository `repo_id`, downloading the missing ones."""
    name, directory = _resolve_repository(repo_id)
    for filename in filenames:
        if (path := directory / filename).exists():
            continue
        if name is None:
            raise ModelError(f"{path} is missing; {OVERRIDE_VARIABLES[repo_id]} must name a copy of {repo_id}")
        from huggingface_hub import hf_hub_download

        try:
            hf_hub_download(name, filename, local_dir=directory)
        except Exception as error:  # the errors of the client, its HTTP library and Xet share no base class
            cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
            raise ModelError(f"cannot download {filename} from {name}; retry, or save it as {path}. {cause}") from error
    return directory


def _download_mediapipe_models() -> None:
    log.warning("Fetching MediaPipe's face mesh (36 MB, once)")
    directory = get_model_directory()
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory) as staging_directory:
        requirements_path = Path(staging_directory, "requirements.txt")
        requirements_path.write_text(_REQUIREMENT)
        arguments = [*_PIP_DOWNLOAD.split(), "-r", str(requirements_path), "-d", staging_directory]
        process = subprocess.run([sys.executable, "-m", "pip", *arguments], capture_output=True, text=True, check=False)
        if process.returncode:
            cause = process.stderr.strip().rpartition("\n")[2]
            raise ModelError(
                f"cannot download MediaPipe's face mesh ({cause}). Without a network, run `facenym models --fetch` "
                "on another machine, copy the directory that it prints, and set FACENYM_MODELS to the copy"
            )
        with zipfile.ZipFile(next(Path(staging_directory).glob("*.whl"))) as wheel:
            for model in MODELS.values():
                if isinstance(model.source, MediaPipeWheel):
                    extracted_path = wheel.extract(f"mediapipe/modules/{model.source.member}", staging_directory)
                    Path(extracted_path).replace(get_local_path(model))
