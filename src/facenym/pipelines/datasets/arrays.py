"""Anonymizing batches of arrays, in any process of a data pipeline."""

import os
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import PIL.Image
import PIL.ImageOps

from facenym.errors import InputError, UsageError
from facenym.generators.protocols import PORTRAIT_SIZE_PX
from facenym.pipelines.anonymization.run import Run
from facenym.pipelines.batch.executors import RunFactory
from facenym.pipelines.options import FILE_OPTIONS, Options
from facenym.pipelines.results import FaceResult
from facenym.vault.keys import KEY_BYTES
from facenym.vault.unenrolled_faces import UnenrolledFaceRepository

_CHANNEL_COUNT = 3
_worker_runs: dict[tuple[int, bytes], Run] = {}
"""By process id and run secret. A forked process must neither use nor close its parent's threads and connections."""


@dataclass(frozen=True)
class BatchResult:
    """One entry for each input image, in order."""

    images: Any
    """An array for an array or a tensor, and else a list of arrays or PIL images, in the layout of the inputs."""
    faces: list[tuple[FaceResult, ...]]
    errors: list[str | None]
    """Why an image was withheld, as when no face is found. It is then black, so that the batch keeps its shape."""


class BatchAnonymizer:
    """A callable that can be pickled or forked, for a DataLoader or `datasets.map`. `Facenym.batch` creates it.

    All its copies are one run: an unenrolled person keeps one face in every process, until the original is closed.
    """

    def __init__(self, create_local_run: RunFactory, create_worker_run: RunFactory, options: Options):
        options.reject_options(FILE_OPTIONS, "for files only, not for an array; use Facenym.anonymize")
        self._create_run, self._secret, self._process_id = create_worker_run, os.urandom(KEY_BYTES), os.getpid()
        run = create_local_run(options, self._secret)
        self._options, self._local_run = options, run
        _ = run.analyzer.fitter  # its first download is made once, and not by each worker
        repository = UnenrolledFaceRepository(run.vault.storage, self._secret)
        self._finalize = weakref.finalize(self, _delete_faces, repository, self._process_id)

    def __call__(self, images: Iterable[Any], names: Sequence[str | None] | None = None) -> BatchResult:
        """Anonymize the uint8 RGB `images`: arrays or CPU tensors of shape (H, W, 3) or (3, H, W), or PIL images.

        `names` says who the main face of each is, enrolled or not. A name gets the same face in every run.
        """
        items = [*images]
        if names is not None and (isinstance(names, str) or len(names) != len(items)):
            raise UsageError(f"names must be a list with one entry for each of the {len(items)} images")
        arrays, run = [_convert_to_array(item, index) for index, item in enumerate(items)], self._get_run()
        outputs, faces, errors = list[Any](), [], list[str | None]()
        for index, (item, array) in enumerate(zip(items, arrays, strict=True)):
            is_channels_first = array.shape[-1] != _CHANNEL_COUNT
            pixels = np.moveaxis(array, 0, -1) if is_channels_first else array
            try:
                name = None if names is None or names[index] is None else str(names[index])
                result = run.anonymize(pixels, name)
                pixels, image_faces, error = result.image, result.faces, None
            except InputError as input_error:
                shape = pixels.shape[:2] if run.options.mode == "inplace" else (PORTRAIT_SIZE_PX, PORTRAIT_SIZE_PX)
                pixels, image_faces, error = np.zeros((*shape, _CHANNEL_COUNT), np.uint8), (), str(input_error)
            pixels = np.ascontiguousarray(np.moveaxis(pixels, -1, 0)) if is_channels_first else pixels
            outputs.append(PIL.Image.fromarray(pixels) if isinstance(item, PIL.Image.Image) else pixels)
            faces.append(image_faces)
            errors.append(error)
        if hasattr(images, "ndim") and images.ndim > 1:
            return BatchResult(np.stack(outputs) if outputs else np.asarray(images), faces, errors)
        return BatchResult(outputs, faces, errors)

    def close(self) -> None:
        """Delete what the processes shared about unenrolled people. A copy in a worker does nothing."""
        if self._finalize:
            self._finalize()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_local_run": None, "_finalize": None}

    def _get_run(self) -> Run:
        if self._local_run and self._process_id == os.getpid():
            return self._local_run
        if (run_key := (os.getpid(), self._secret)) not in _worker_runs:
            _worker_runs[run_key] = self._create_run(self._options, self._secret)
        return _worker_runs[run_key]


def _delete_faces(repository: UnenrolledFaceRepository, owner_process_id: int) -> None:
    if os.getpid() == owner_process_id:
        repository.delete_faces()


def _convert_to_array(image: Any, index: int) -> np.ndarray:
    if isinstance(image, PIL.Image.Image):
        image = PIL.ImageOps.exif_transpose(image).convert("RGB")
    array = np.asarray(image)
    if array.dtype != np.uint8 or array.ndim != 3 or _CHANNEL_COUNT not in array.shape[::2] or not array.size:
        raise UsageError(
            f"images[{index}] is {array.dtype} of shape {array.shape}; expected a batch of uint8 RGB images of shape"
            " (H, W, 3) or (3, H, W), before any normalization"
        )
    return array
