"""A run: the images and videos in which an unenrolled person keeps one identity."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from facenym.analysis.analyzer import FaceAnalyzer
from facenym.analysis.face import validate_image
from facenym.errors import NoFaceError, UsageError
from facenym.media.boxes import overlaps_image
from facenym.pipelines.anonymization.assignment import IdentityAssigner
from facenym.pipelines.anonymization.plan import Plan, PlannedFrame
from facenym.pipelines.anonymization.planning import Planner
from facenym.pipelines.anonymization.renderer import FrameRenderer
from facenym.pipelines.options import FILE_OPTIONS, Options
from facenym.pipelines.results import ImageResult
from facenym.pipelines.threads import limit_blas_threads
from facenym.types import Array, Image
from facenym.vault.store import Vault

if TYPE_CHECKING:
    from facenym.media.credentials import C2paSigner


@dataclass(frozen=True)
class Run:
    """Anonymizes media under one set of `options`. `Facenym.run` creates it."""

    options: Options
    analyzer: FaceAnalyzer
    vault: Vault
    assigner: IdentityAssigner
    planner: Planner
    create_renderer: Callable[[], FrameRenderer]
    executor: Executor
    """One background thread."""
    load_models: Callable[[], None]
    """Loads what rendering needs, so that the first frame of a video does not wait for it."""
    credentials: C2paSigner | None

    def anonymize(self, image: Image, name: str | None = None, boxes: Sequence[Array] = ()) -> ImageResult:
        """Anonymize the (H, W, 3) uint8 `image`, and fill the xyxy `boxes`. `name` is the main face, enrolled or not.

        The releases are recorded before this returns. No face and no box raises NoFaceError, unless `allow_no_face`.
        """
        self.options.reject_options(FILE_OPTIONS, "for files only, not for an array; use Facenym.anonymize")
        height, width = (image := validate_image(image)).shape[:2]
        boxes = [np.asarray(xyxy, float) for xyxy in boxes]
        if boxes and self.options.mode == "portrait":
            raise UsageError("boxes go with mode 'inplace' only")
        for xyxy in boxes:
            if xyxy.shape != (4,) or not overlaps_image(xyxy, (width, height)):
                raise UsageError(f"the box {xyxy.tolist()} covers nothing of the {width}x{height} pixel image")
        result = self.anonymize_page(image, name, boxes)
        if not (result.faces or boxes or self.options.allow_no_face):
            raise NoFaceError("no face found, so the image is withheld; Options(allow_no_face=True) returns it")
        return result

    @limit_blas_threads
    def anonymize_page(
        self, image: Image, name: str | None, boxes: Sequence[Array], analysis: tuple[Plan, PlannedFrame] | None = None
    ) -> ImageResult:
        """Like `anonymize`, for one page of a file: the caller checks `boxes` and withholds a result with no face."""
        plan, frame = analysis or self.planner.plan_image(image, name)
        recording = self.executor.submit(self.vault.releases.add_releases, plan.releases)
        rendered = self.create_renderer().render_frame(image, replace(frame, boxes=[*frame.boxes, *boxes]), plan)
        recording.result()
        return ImageResult(rendered.image, tuple(rendered.faces.values()))
