"""The anonymization methods that an evaluation compares."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

import cv2
import numpy as np

from facenym.api import Facenym
from facenym.errors import UsageError
from facenym.evaluation.dataset import STILL_IMAGE, Dataset
from facenym.evaluation.pipeline_adapter import anonymize_video
from facenym.evaluation.study import Study
from facenym.geometry import get_pixel_box
from facenym.identity.samplers import find_sampler
from facenym.media.images import read_image
from facenym.media.paths import find_media
from facenym.pipelines.options import Options
from facenym.types import Array, Image

ABLATIONS = {"hsae": ["kl"], "mixer": ["without-ano", "without-div", "without-intra", "without-inter"]}
_BLUR_SIGMAS_PER_FACE = 12
_PIXELATION_GRID = (8, 8)


@dataclass(frozen=True)
class Method:
    """A named method, with one anonymizer per secret key."""

    name: str
    anonymizers: list[Callable[[Dataset, Array], Iterator[Image | None]]]
    """Each takes a dataset and its main faces' (N, 4) xyxy boxes, and yields an image or None per sample."""


@contextmanager
def open_temporary_facenym(**models: str) -> Iterator[Facenym]:
    """Yield a `Facenym` with `models` and a temporary vault and key, so that the user's vault is never opened."""
    with tempfile.TemporaryDirectory() as root, Facenym(Path(root, "vault"), Path(root, "key"), **models) as nym:
        yield nym


def _run_facenym(options: Options, key_per_person: bool, dataset: Dataset, _boxes: Array) -> Iterator[Image | None]:
    # An undetected face must be scored as a leak. NoFaceError would exclude it from the privacy metrics.
    options, sampler = replace(options, allow_no_face=True), options.sampler or ""
    with open_temporary_facenym() as nym, tempfile.TemporaryDirectory() as temporary_directory:
        shared_run, video_path = nym.run(options), Path(temporary_directory, "video.mp4")

        def anonymize_sample(index: int) -> Path | Image:
            path, person = dataset.directory / dataset.files[index], str(dataset.people[index])
            run, name = shared_run, None if sampler.startswith("mixer") else person
            if name is None:  # ID-Mixer maps each image independently, without a person label
                run = nym.run(replace(options, context=person if key_per_person else ""))
            elif "=" in sampler:  # a shared context would reject near duplicates, and hide an ablation's mode collapse
                run = nym.run(replace(options, context=person))
            if dataset.frame_indices[index] == STILL_IMAGE:
                return run.anonymize(read_image(path).pixels, name).image
            anonymize_video(run, path, video_path, name)
            return video_path

        yield from dataset.iter_images(anonymize_sample)


def _blur_face(face: Image) -> Image:
    return cv2.GaussianBlur(face, (0, 0), max(face.shape[:2]) / _BLUR_SIGMAS_PER_FACE)


def _pixelate_face(face: Image) -> Image:
    cells = cv2.resize(face, _PIXELATION_GRID, interpolation=cv2.INTER_AREA)
    return cv2.resize(cells, face.shape[1::-1], interpolation=cv2.INTER_NEAREST)


def _run_baseline(filter_face: Callable[[Image], Image], dataset: Dataset, boxes: Array) -> Iterator[Image | None]:
    for source, xyxy in zip(dataset.iter_images(), boxes, strict=True):
        image = np.array(source)
        left, top, right, bottom = get_pixel_box(xyxy.reshape(2, 2), image.shape)
        image[top:bottom, left:right] = filter_face(image[top:bottom, left:right])
        yield image


def read_external_output(directory: Path, dataset: Dataset, _boxes: Array | None = None) -> Iterator[Image | None]:
    """Yield another tool's output for each sample: the file in `directory` with its relative path, in any format."""
    path_by_stem = {path.relative_to(directory).with_suffix(""): path for path in find_media(directory)}
    paths = [path_by_stem.get(file.with_suffix("")) for file in dataset.files]
    if not any(paths):
        raise UsageError(f"{directory} has no image with the relative path of an input, such as {dataset.files[0]}")
    return dataset.iter_images(lambda k: path if (path := directory / dataset.files[k]).exists() else paths[k])


def build_methods(study: Study) -> list[Method]:
    """Return the methods that `study` selects: external tools, facenym's configurations, and the baselines."""
    samplers = {sampler: sampler for sampler in study.samplers}
    for kind, variants in ABLATIONS.items() if study.ablations is not None else []:
        samplers[kind] = kind
        for name in (f"{kind}-{variant}" for variant in variants):
            samplers[name] = f"{kind}={Path(study.ablations or '', f'{name}.onnx')}"
    methods = [
        Method(name, [partial(read_external_output, Path(directory)) for directory in directories])
        for name, directories in study.others.items()
    ]
    for generator, mode in product(study.generators, study.modes):
        if generator != study.sampler_generator and (generator, mode) != ("fiva", "portrait"):
            options = Options(mode=mode, generator=generator)
            methods.append(Method(f"{mode} {generator}", [partial(_run_facenym, options, True)] * 2))
    for generator, mode, (name, sampler) in product(
        filter(None, [study.sampler_generator]), study.modes, samplers.items()
    ):
        find_sampler(sampler)
        options = Options(mode=mode, generator=generator, sampler=sampler, traits=study.traits)
        methods.append(Method(f"{mode} {name}", [partial(_run_facenym, options, True)] * 2))
        if sampler == "mixer":
            methods.append(Method(f"{mode} mixer, one key for all", [partial(_run_facenym, options, False)]))
    for name, filter_face in [("blur", _blur_face), ("pixelate", _pixelate_face)] if study.baselines else []:
        methods.append(Method(name, [partial(_run_baseline, filter_face)]))
    return methods
