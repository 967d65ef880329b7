"""Recipe for FIVA's generator, trained on target faces alone.

Half of a batch is conditioned on embeddings at a random cosine to the targets' own, with identity and adversarial
losses. The other half is conditioned on its own negated embedding, with a reconstruction loss.
"""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as fn

from facenym import landmarks
from facenym.analysis.recognizer import decode_traits
from facenym.generators.head import FACE_BOX, SMALL_TEXTURE_SIZE_PX, HeadModel
from facenym.generators.mesh.texture import encode_traits
from facenym.nn.discriminators import Discriminators, FeatureExtractor
from facenym.nn.tensors import to_tensor
from facenym.training.adversarial import AdversarialTrainer
from facenym.training.data.cache import decode_image, decode_images, load_or_build, unpack_images
from facenym.training.data.compositor import DifferentiableCompositor, compute_shape_flows
from facenym.training.data.crops import load_labeled_crops
from facenym.training.data.datasets import Corpus
from facenym.training.data.masks import build_face_masks, build_opening_mask
from facenym.training.data.sampling import compute_sampling_weights, fit_identity_axes, sample_indices
from facenym.training.data.selection import load_selection
from facenym.training.data.tensor_augmentation import BLACK_OFFSET, degrade_batch, sample_uniform
from facenym.training.data.textures import load_sharp_textures
from facenym.training.export import export_onnx
from facenym.training.losses import compute_feature_distance, compute_identity_loss, compute_traits_loss
from facenym.training.quantization import store_weights_as_fp16
from facenym.training.recipes.fiva.network import IDENTITY_DIMENSIONS, TRAIT_FEATURE_COUNT, FivaExport, FivaNetwork
from facenym.training.recipes.recogniser import load_trained_recognizer
from facenym.training.teachers import EMBEDDING_DIMENSIONS, TeacherEnsemble
from facenym.training.trainer import DEVICE, autocast_bf16
from facenym.types import Array, Traits

_HALF_BATCH_SIZE = 32 if DEVICE.type == "cuda" else 4
_LOSS_WEIGHTS = {"pixels": 2.0, "features": 0.8, "adversarial": 0.6, "identity": 6.6, "traits": 0.4, "blotches": 12.0}
_GENERATOR_LEARNING_RATE = 6e-4
_DISCRIMINATOR_LEARNING_RATE = 3e-4
_MAX_IDENTITY_COSINE = 0.72
"""The identity loss is zero above this cosine with the negated embedding, to avoid overfitting the recognizers."""
_GENERATOR_BETAS = (0.5, 0.99)
_WILD_TO_SHARP_RATIO = 3
_MAX_REPELLED_COSINE = 0.6
_SHADOW_STRENGTH_RANGE = (-0.3, 0.5)


class _TargetFaces:
    """Shape-normalized faces: small unconstrained ones, then sharp portraits. Above 128 px, only the latter."""

    def __init__(self, corpus: Corpus, head: HeadModel, size_px: int, student: nn.Module):
        arrays, scale = load_selection(corpus, head), size_px // SMALL_TEXTURE_SIZE_PX
        box = tuple(slice(scale * axis.start, scale * axis.stop) for axis in FACE_BOX)
        sharp = [
            cv2.resize(decode_image(values), (size_px, size_px), interpolation=cv2.INTER_AREA)[box]
            for values in unpack_images(load_sharp_textures(corpus, head), "textures")
        ]
        wild = arrays["faces"][: None if scale == 1 else 0]
        self.faces, self._student = torch.from_numpy(np.array([*wild, *sharp])).to(DEVICE), student
        encoded, backgrounds = unpack_images(load_labeled_crops(corpus), "crops"), slice(len(arrays["uv_maps"]))
        crops = decode_images([encoded[k] for k in arrays["indices"][backgrounds]])
        flows = compute_shape_flows(head, arrays["shape_basis"][:1])
        self._compositor = DifferentiableCompositor(
            arrays["uv_maps"], crops, arrays["skin_colors"][backgrounds].astype("f4"), flows
        ).to(DEVICE)
        self._margins = [
            scale * values for axis in FACE_BOX[::-1] for values in (axis.start, SMALL_TEXTURE_SIZE_PX - axis.stop)
        ]
        left, right, teeth = (build_opening_mask(head, opening)[FACE_BOX] for opening in landmarks.OPENINGS)
        self.masks = [
            fn.interpolate(torch.from_numpy(values).float()[None, None], scale_factor=scale, mode="bilinear").to(DEVICE)
            for values in (build_face_masks(head)[0], left + right, teeth)
        ]
        # Every sharp portrait has visible teeth, its own or another portrait's.
        self.mean = to_tensor(self.faces[len(wild) :]).mean(0, keepdim=True)
        skin_color = (self.mean * self.masks[0]).sum((2, 3), keepdim=True) / self.masks[0].sum()
        self.mean = torch.lerp(skin_color.expand_as(self.mean), self.mean, self.masks[0])
        predictions = load_or_build(corpus.work_directory / f"fiva-{size_px}.npz", self._embed_faces)
        features = np.array([encode_traits(Traits.from_row(row)) for row in predictions["traits"]], "f4")
        weights = compute_sampling_weights(predictions["traits"])
        weights[: len(wild)] *= (
            _WILD_TO_SHARP_RATIO * weights[len(wild) :].sum() / max(weights[: len(wild)].sum(), 1e-9)
        )
        self.vectors, self.traits, self.features, self.cumulative_weights = (
            torch.from_numpy(values).float().to(DEVICE)
            for values in (predictions["vectors"], predictions["traits"], features, weights.cumsum() / weights.sum())
        )

    def _embed_faces(self) -> dict[str, Array]:
        vectors, traits = [], []
        for faces in self.faces.split(16 * _HALF_BATCH_SIZE):
            with autocast_bf16(DEVICE):
                predictions = self._student(self.composite(torch.lerp(self.mean, to_tensor(faces), self.masks[0])))
            vectors.append(fn.normalize(predictions[0].float()).cpu().numpy())
            traits += [decode_traits(row).to_row() for row in predictions[1].float().cpu().numpy()]
        return {"vectors": np.vstack(vectors), "traits": np.array(traits)}

    def composite(self, faces: Tensor) -> Tensor:
        """Return `faces` (N, 3, H, W) composited on photos, as (N, 3, 112, 112) recognizer crops."""
        height = faces.shape[2]
        cheeks = faces[:, :, height // 2 : 5 * height // 8, height // 6 : -height // 6]
        skin_colors = 127.5 + 127.5 * cheeks.mean((2, 3))
        crops = self._compositor(
            fn.pad(faces, self._margins, "replicate"), 0 * skin_colors[:, :1], skin_colors.detach().clamp(min=20), 1
        )
        return crops.contiguous(memory_format=torch.channels_last)


def _add_shadows(faces: Tensor) -> Tensor:
    """Return `faces` multiplied by random low-frequency shadows, which the network must ignore."""
    shadows = fn.interpolate(torch.randn_like(faces[:, :1, ::12, ::10]), faces.shape[2:], mode="bilinear")
    return (faces + BLACK_OFFSET) * (
        sample_uniform(faces, *_SHADOW_STRENGTH_RANGE).clamp(min=0) * shadows
    ).exp() - BLACK_OFFSET


def train(
    corpus: Corpus,
    teacher_paths: Sequence[Path],
    minutes: float,
    output_directory: Path,
    size_px: int = SMALL_TEXTURE_SIZE_PX,
) -> None:
    """Train for `minutes` on textures of `size_px` and write fiva-1.onnx to `output_directory`."""
    teachers, student = TeacherEnsemble(teacher_paths).to(DEVICE), load_trained_recognizer(corpus)
    torch.manual_seed(0)
    targets = _TargetFaces(corpus, HeadModel.load(output_directory / "head-1.npz"), size_px, student)
    axes = fit_identity_axes(targets.vectors.cpu(), targets.features.cpu(), IDENTITY_DIMENSIONS).to(DEVICE)
    generator = FivaNetwork(targets.masks[0], targets.masks[1], targets.masks[2], axes).to(DEVICE)
    codes = torch.cat([generator.project_embedding(targets.vectors), targets.features], 1)
    generator.fit(targets.mean, zip(map(to_tensor, targets.faces.split(512)), codes.split(512), strict=True))
    extractor = FeatureExtractor(to_tensor(targets.faces[-8:]) * generator.mask)
    discriminators = Discriminators(3, targets.features.shape[1], [32, 64, 128, 192, 192]).to(DEVICE)
    optimizer = torch.optim.Adam(generator.parameters(), _GENERATOR_LEARNING_RATE, _GENERATOR_BETAS, fused=True)
    checkpoint = corpus.work_directory / f"fiva-{size_px}.pt"
    trainer = AdversarialTrainer(
        checkpoint, minutes, generator, optimizer, {"face": discriminators}, _DISCRIMINATOR_LEARNING_RATE
    )

    def step() -> None:
        rows = sample_indices(targets.cumulative_weights, _HALF_BATCH_SIZE)
        faces, embeddings, features = to_tensor(targets.faces[rows]), targets.vectors[rows], targets.features[rows]
        faces = torch.where(sample_uniform(faces, 0, 1) < 0.5, faces.flip(3), faces)
        cosines = sample_uniform(faces, 0, _MAX_REPELLED_COSINE)[:, :, 0, 0]
        random_directions = fn.normalize(torch.randn_like(embeddings[:, :IDENTITY_DIMENSIONS]) @ axes.T)
        repelled = cosines * fn.normalize(embeddings @ axes @ axes.T) + (1 - cosines**2).sqrt() * random_directions
        with autocast_bf16(DEVICE):
            generated = generator(
                _add_shadows(faces.repeat(2, 1, 1, 1)), torch.cat([-embeddings, repelled]), features.repeat(2, 1)
            )
        crops = degrade_batch(targets.composite(generated[_HALF_BATCH_SIZE:]))
        target = generator.normalize_lighting(faces)
        with autocast_bf16(DEVICE):
            fake, real = extractor(generated * generator.mask), extractor(target * generator.mask)
            adversarial_loss = discriminators.compute_generator_loss(fake, features.repeat(2, 1))
            teacher_embeddings, (student_embeddings, traits) = teachers(crops), student(crops)
        predictions = fn.normalize(torch.cat([student_embeddings, teacher_embeddings]).float()) @ axes
        opposite_cosines = -(predictions * fn.normalize(repelled @ axes).repeat(2, 1)).sum(1)
        reconstructed = [level[:_HALF_BATCH_SIZE] for level in fake]
        traits = traits.float()
        expected = targets.traits[rows]
        losses = {
            "pixels": compute_feature_distance(reconstructed[:1], real[:1]),
            "features": compute_feature_distance(reconstructed[1:], real[1:]),
            "adversarial": adversarial_loss,
            "blotches": generator.compute_blotch_loss(generated[_HALF_BATCH_SIZE:]),
            "identity": compute_identity_loss(opposite_cosines, _MAX_IDENTITY_COSINE),
            "traits": compute_traits_loss(traits, expected),
        }
        trainer.update_networks(losses, _LOSS_WEIGHTS, face=(real, fake, features.repeat(3, 1)))

    trainer.run_steps(step)
    example = torch.ones(1, EMBEDDING_DIMENSIONS + TRAIT_FEATURE_COUNT + generator.mean.numel()) / 2
    export_onnx(FivaExport(trainer.average), example, ["face"], output_directory / "fiva-1.onnx")
    store_weights_as_fp16(output_directory / "fiva-1.onnx")
