"""Recipe for the sketcher, which maps an identity's embedding and traits to a 128 px head texture and a shape.

Half of a batch reconstructs real faces from their own embeddings. The other half has random embeddings, with
adversarial losses and an identity loss computed after compositing on photos.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as fn

from facenym.generators.head import FACE_BOX, HeadModel
from facenym.nn.discriminators import Discriminators, FeatureExtractor
from facenym.training.adversarial import AdversarialTrainer
from facenym.training.data.datasets import Corpus
from facenym.training.data.tensor_augmentation import degrade_batch, low_pass
from facenym.training.export import export_onnx
from facenym.training.losses import compute_feature_distance, compute_identity_loss, compute_traits_loss
from facenym.training.quantization import store_weights_as_fp16
from facenym.training.recipes.recogniser import load_trained_recognizer
from facenym.training.recipes.sketcher.batches import BATCH_SIZE, IDENTITY_DIMENSIONS, SketcherBatches
from facenym.training.recipes.sketcher.inference import TextureGeneratorExport
from facenym.training.recipes.sketcher.network import TextureNetwork
from facenym.training.teachers import TeacherEnsemble
from facenym.training.trainer import DEVICE, autocast_bf16

_LOSS_WEIGHTS = {
    "face_pixels": 2.0,
    "face_features": 0.8,
    "face_adversarial": 0.45,
    "head_pixels": 3.0,
    "head_features": 1.0,
    "head_adversarial": 0.1,
    "identity": 8.0,
    "traits": 0.15,
    "shape": 0.15,
}
_BASE_LEARNING_RATE = 1.8e-3
_DISCRIMINATOR_LEARNING_RATE = 3e-4
_PRIOR_EXAMPLE_COUNT = 70_000
_MAX_IDENTITY_COSINE = 0.75
"""The identity loss is zero above this cosine, to avoid overfitting the recognizers."""
_GENERATOR_BETAS = (0.3, 0.99)
_BATCH_SCALING_EXPONENT = 0.4
_IN_PLACE_FRACTION = 0.5
_SHAPE_PENALTY = 0.3


def train(corpus: Corpus, teacher_paths: Sequence[Path], minutes: float, output_directory: Path) -> None:
    """Train for `minutes` against `teacher_paths` and write sketcher-1.onnx to `output_directory`."""
    teachers, student = TeacherEnsemble(teacher_paths).to(DEVICE), load_trained_recognizer(corpus)
    torch.manual_seed(0)
    head = HeadModel.load(output_directory / "head-1.npz")
    batches = SketcherBatches(corpus, head, teachers, student)
    style_bank, compositor, extractor = batches.style_bank, batches.compositor, FeatureExtractor(batches().faces)
    generator = TextureNetwork(IDENTITY_DIMENSIONS, style_bank.condition_count, len(style_bank.shapes)).to(DEVICE)
    generator.linear_prior.fit(batches.iter_examples(_PRIOR_EXAMPLE_COUNT), batches.face_mask)
    face_discriminator = Discriminators(3, style_bank.condition_count, [48, 96, 192, 256, 256]).to(DEVICE)
    head_discriminator = Discriminators(4, style_bank.condition_count, [32, 64, 128, 192, 192]).to(DEVICE)
    learning_rate = _BASE_LEARNING_RATE * BATCH_SIZE**_BATCH_SCALING_EXPONENT
    optimizer = torch.optim.Adam(generator.parameters(), learning_rate, _GENERATOR_BETAS, fused=True)
    checkpoint = corpus.work_directory / "sketcher.pt"
    discriminators = {"face": face_discriminator, "head": head_discriminator}
    trainer = AdversarialTrainer(
        checkpoint, minutes, generator, optimizer, discriminators, _DISCRIMINATOR_LEARNING_RATE, style_bank=style_bank
    )

    def extract_face_features(faces: Tensor) -> list[Tensor]:
        return extractor(faces * batches.face_mask)

    def extract_head_features(heads: Tensor) -> list[Tensor]:
        return extractor(torch.lerp(low_pass(heads, 8), heads, batches.head_mask))

    def step() -> None:
        batch = batches()
        vectors = torch.cat([batch.vectors, fn.normalize(torch.randn_like(batch.vectors))])
        conditions = batch.conditions.repeat(2, 1)
        with autocast_bf16(DEVICE):
            generated, shapes = generator(torch.cat([vectors * IDENTITY_DIMENSIONS**0.5, conditions], 1))
        crops = degrade_batch(compositor(generated, shapes, batch.skin_colors.repeat(2, 1), _IN_PLACE_FRACTION))
        with autocast_bf16(DEVICE):
            faces = extract_face_features(generated[(slice(None), slice(3), *FACE_BOX)])
            real_faces = extract_face_features(batch.faces)
            heads, real_heads = extract_head_features(generated[BATCH_SIZE:]), extract_head_features(batch.heads)
            face_adversarial = face_discriminator.compute_generator_loss(faces, conditions)
            head_adversarial = head_discriminator.compute_generator_loss(heads, batch.conditions)
            teacher_embeddings, (student_embeddings, traits) = teachers(crops[BATCH_SIZE:]), student(crops)
        cosines = (
            fn.normalize(torch.cat([student_embeddings, teacher_embeddings]).float())
            @ style_bank.axes
            * torch.cat([vectors, vectors[BATCH_SIZE:]])
        )
        reconstructed = [level[:BATCH_SIZE] for level in faces]
        traits = traits.float()
        expected = batch.traits.repeat(2, 1)
        losses = {
            "face_pixels": compute_feature_distance(reconstructed[:1], real_faces[:1]),
            "face_features": compute_feature_distance(reconstructed[1:], real_faces[1:]),
            "face_adversarial": face_adversarial,
            "head_pixels": compute_feature_distance(heads[:1], real_heads[:1]),
            "head_features": compute_feature_distance(heads[1:], real_heads[1:]),
            "head_adversarial": head_adversarial,
            "identity": compute_identity_loss(cosines.sum(1), _MAX_IDENTITY_COSINE),
            "traits": compute_traits_loss(traits, expected),
            "shape": fn.mse_loss(shapes[:BATCH_SIZE, : batch.shapes.shape[1]], batch.shapes)
            + _SHAPE_PENALTY * shapes.square().mean(),
        }
        trainer.update_networks(
            losses,
            _LOSS_WEIGHTS,
            face=(real_faces, faces, batch.conditions.repeat(3, 1)),
            head=(real_heads, heads, conditions),
        )

    trainer.run_steps(step)
    exported = TextureGeneratorExport(trainer.average, style_bank, head)
    export_onnx(exported, torch.ones(1, sum(exported.sizes)), ["sketch", "shape"], output_directory / "sketcher-1.onnx")
    store_weights_as_fp16(output_directory / "sketcher-1.onnx")
