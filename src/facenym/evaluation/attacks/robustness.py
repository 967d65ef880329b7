"""The `watermark` protocol: imperceptibility, and robustness of blind decoding to distortions."""

import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from facenym import landmarks
from facenym.errors import UsageError
from facenym.evaluation.attacks.baseline_watermarks import BASELINE_IMAGE_COUNTS, BaselineWatermark
from facenym.evaluation.attacks.collusion import COLLUSION_NOTE, run_collusion_attack
from facenym.evaluation.attacks.distortions import (
    PAPER_DISTORTIONS,
    REMOVAL_ATTACKS,
    SHARING_DISTORTIONS,
    compress_image,
    resize_image,
    write_video,
)
from facenym.evaluation.dataset import Dataset
from facenym.evaluation.methods import open_temporary_facenym
from facenym.evaluation.metrics import compute_ssim_map
from facenym.evaluation.pipeline_adapter import PipelineAdapter
from facenym.evaluation.progress import ProgressTracker
from facenym.evaluation.releases import DECOY_BATCH_SIZE, WatermarkedImage, add_decoy_releases, anonymize_with_original
from facenym.evaluation.reports.audit_result import AuditResult, TableRows
from facenym.evaluation.study import Study
from facenym.geometry import crop_image, get_pixel_box, get_window_matrix
from facenym.pipelines.anonymization.run import Run
from facenym.pipelines.options import Options
from facenym.types import Image
from facenym.watermark.signatures import unpack_signs

_IMAGE_SIZE_PX = 512
_MAX_ATTACKED_IMAGES = 100
_MAX_SMALL_FACE_IMAGES = 50
_SMALL_FACE_WIDTHS_PX = [96, 72, 60, 48, 40]
_SMALL_FACE_JPEG_QUALITIES = [95, 70]
_FIGURE_FACE_COUNT = 5
_FIGURE_CROP_SIZE_PX = 224
_FIGURE_WATERMARK_GAIN = 10
_CHEEK_VERTEX = 205
_VIDEO_ROW = "two seconds of H.264"


def run_audit(dataset: Dataset, study: Study, track_progress: ProgressTracker) -> AuditResult:
    """Watermark the faces of `dataset`, distort them, and trace them in a vault of `study.releases` releases."""
    baselines = {method: BaselineWatermark(method) for method in BASELINE_IMAGE_COUNTS if study.peers}
    distortions, result, sources, outputs = PAPER_DISTORTIONS | SHARING_DISTORTIONS, AuditResult(), [], []
    with open_temporary_facenym() as nym, tempfile.TemporaryDirectory() as temporary_directory:
        pipeline, run = (
            PipelineAdapter(nym),
            nym.run(Options(mode=study.modes[0], generator=study.generators[0])),
        )
        for index, image in enumerate(track_progress(dataset.iter_images(), "watermarking", len(dataset.files))):
            source = None if image is None else resize_image(image, _IMAGE_SIZE_PX / max(image.shape))
            if source is not None and (output := anonymize_with_original(run, source, str(index))):
                sources.append(source)
                outputs.append(output)
        if not outputs:
            raise UsageError(f"{dataset.directory} has no face that can be replaced")
        decoy_count = max(study.releases - len(outputs), 0)
        batches = add_decoy_releases(nym.vault, outputs[0].release.identity, decoy_count)
        list(track_progress(batches, "filling the vault", -(-decoy_count // DECOY_BATCH_SIZE)))
        scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for index, output in enumerate(track_progress(outputs, "distorting", len(outputs))):
            rng = np.random.default_rng(index)
            for name, distort in (distortions | (REMOVAL_ATTACKS if index < _MAX_ATTACKED_IMAGES else {})).items():
                distorted = distort(output.image, output.mesh, rng)
                for metric, value in _measure_decoding(pipeline, distorted, output).items():
                    scores[name][metric].append(value)
            write_video(output.image, path := Path(temporary_directory, "video.mp4"))
            scores[_VIDEO_ROW]["traced"].append(output.release.id in {x.release for x in nym.trace(path)[0].faces})
        quality = {"facenym": _measure_quality(outputs, [output.image for output in outputs])}
        for method, baseline in baselines.items():
            images = [
                baseline.embed_payload(output.unmarked_image) for output in outputs[: BASELINE_IMAGE_COUNTS[method]]
            ]
            quality[method] = _measure_quality(outputs, images)
            for name, distort in track_progress(distortions.items(), method, len(distortions)):
                copies = (distort(image, outputs[k].mesh, np.random.default_rng(k)) for k, image in enumerate(images))
                scores[name][f"bits, {method}"] = [*map(baseline.measure_bit_accuracy, copies)]
        means = {name: {metric: float(np.mean(x)) for metric, x in row.items()} for name, row in scores.items()}
        note = f"{len(outputs)} of {len(dataset.files)} faces were replaced, in images of {_IMAGE_SIZE_PX} px."
        result.add_table("Faintness", note, quality)
        note = f"The vault has {len(outputs) + decoy_count:,} releases. An undetected face has a bit accuracy of 0.5."
        result.add_table("Tables 12 and 13", note, {name: means[name] for name in PAPER_DISTORTIONS})
        result.add_table("Leaks", note, {name: means[name] for name in [*SHARING_DISTORTIONS, _VIDEO_ROW]})
        note = f"On the first {_MAX_ATTACKED_IMAGES} images."
        result.add_table("Removal", note, {name: means[name] for name in REMOVAL_ATTACKS})
        widths = track_progress(_SMALL_FACE_WIDTHS_PX, "downscaling", len(_SMALL_FACE_WIDTHS_PX))
        rows: TableRows = {f"{x} px": _measure_small_faces(pipeline, run, sources, outputs, x) for x in widths}
        result.add_table("Small faces", "The fraction traced, by the face's width from ear to ear.", rows)
        rows = run_collusion_attack(nym, run, sources[:_MAX_ATTACKED_IMAGES], outputs[:_MAX_ATTACKED_IMAGES])
        result.add_table("Averaging", COLLUSION_NOTE, rows)
    caption = f"Cheeks at 2x: unmarked, watermarked, and the watermark amplified {_FIGURE_WATERMARK_GAIN} times"
    result.images[caption] = np.hstack([_crop_cheek_views(output) for output in outputs[:_FIGURE_FACE_COUNT]])
    return result


def _measure_decoding(pipeline: PipelineAdapter, image: Image, output: WatermarkedImage) -> dict[str, float]:
    start = time.perf_counter()
    is_traced, soft_bits = pipeline.decode_release(image, output.release)
    elapsed_ms = 1000 * (time.perf_counter() - start)
    accuracy = (
        0.5 if soft_bits is None else float(np.mean(np.sign(soft_bits) == unpack_signs(output.release.signature)))
    )
    return {"bits": accuracy, "traced": is_traced, "ms": elapsed_ms}


def _measure_quality(outputs: Sequence[WatermarkedImage], images: Sequence[Image]) -> dict[str, float]:
    """Compare the watermarked `images` with the unmarked versions in `outputs`."""
    rows = []
    for output, image in zip(outputs, images, strict=False):
        left, top, right, bottom = get_pixel_box(output.mesh[:, :2], image.shape)
        face, ssim = np.s_[top:bottom, left:right], compute_ssim_map(output.unmarked_image, image)
        face_psnr = cv2.PSNR(output.unmarked_image[face], image[face])
        rows.append([cv2.PSNR(output.unmarked_image, image), ssim.mean(), face_psnr, ssim[face].mean()])
    names = ["PSNR", "SSIM", "PSNR of the face", "SSIM of the face"]
    return {"portraits": len(rows), **dict(zip(names, np.mean(rows, 0).tolist(), strict=True))}


def _measure_small_faces(
    pipeline: PipelineAdapter, run: Run, sources: list[Image], outputs: list[WatermarkedImage], width_px: int
) -> dict[str, float]:
    traced = defaultdict(list)
    for index, output in enumerate(outputs[:_MAX_SMALL_FACE_IMAGES]):
        scale = width_px / landmarks.get_face_width(output.mesh)
        traced["shrunk after marking"].append(
            pipeline.decode_release(resize_image(output.image, scale), output.release)[0]
        )
        if run.options.mode == "inplace" and (
            small := anonymize_with_original(run, resize_image(sources[index], scale), str(index))
        ):
            for quality in _SMALL_FACE_JPEG_QUALITIES:
                is_traced, _ = pipeline.decode_release(compress_image(small.image, "JPEG", quality), small.release)
                traced[f"marked at this size, JPEG {quality}"].append(is_traced)
    return {name: float(np.mean(values)) for name, values in traced.items()}


def _crop_cheek_views(output: WatermarkedImage) -> Image:
    difference = cv2.addWeighted(
        output.image, _FIGURE_WATERMARK_GAIN, output.unmarked_image, -_FIGURE_WATERMARK_GAIN, 128
    )
    to_crop = get_window_matrix(output.mesh[_CHEEK_VERTEX, :2], _FIGURE_CROP_SIZE_PX // 2, 0, _FIGURE_CROP_SIZE_PX)
    return np.vstack(
        [crop_image(view, to_crop, _FIGURE_CROP_SIZE_PX) for view in (output.unmarked_image, output.image, difference)]
    )
