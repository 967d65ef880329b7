import pickle
import shutil
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from torch.nn import functional as fn

from facenym import Facenym, ModelError, Options, UsageError
from facenym.evaluation.releases import anonymize_with_original
from facenym.generators.diffusion.control import render_normal_map
from facenym.generators.diffusion.pipeline import PROMPT, Pipeline
from facenym.generators.diffusion.watermark import LatentWatermarkEncoder, load_active_encoder
from facenym.generators.mesh.face import PosedFace
from facenym.landmarks import NOSE_TIP, get_five_points
from facenym.models.download import fetch_model, fetch_repository
from facenym.models.registry import (
    LATENT_DECODER_FILE,
    LATENT_ENCODER_FILE,
    LATENT_VAE,
    MODELS,
    STABLE_DIFFUSION,
    VAE_FILES,
    MediaPipeWheel,
)
from facenym.nn.tensors import to_images
from facenym.training.data.vae_features import load_features
from facenym.training.recipes import latent
from facenym.types import Appearance
from facenym.watermark.watermarker import Watermarker

VECTORS = np.random.default_rng(0).standard_normal((2, 512)).astype("f4") / 512**0.5


def render_control(generator, yaw=0.0, size_px=128):
    blank = Appearance(np.zeros((468, 3)), np.zeros((2, 8, 8, 4), np.uint8))
    driver = generator.head.mean @ cv2.Rodrigues(np.array([0, yaw, 0.4]))[0].T
    return render_normal_map(PosedFace.from_mesh(generator.head, driver, blank), size_px)


def test_the_control_image_is_an_upright_head_of_normals_in_the_ffhq_frame(generator):
    image, mesh = render_control(generator, size_px=512)
    assert get_five_points(mesh)[:2].ravel() == pytest.approx([192, 242, 319, 242], abs=4)
    x, y = mesh[NOSE_TIP, :2].astype(int)
    assert (image[0, 0] == 127).all() and image[y, x, 2] > 245
    assert image[y, x - 110, 0] < 90 < 165 < image[y, x + 110, 0] and image[70, 256, 1] > 190
    assert image[505, 256, 2] > 230


def test_prompt_embeddings_match_a_reference_encoder_with_the_id_token_replaced(tiny_diffusion):
    pipeline, weights = Pipeline(), torch.load(tiny_diffusion["FACENYM_ARC2FACE"] / "encoder/pytorch_model.bin")

    def apply_layer(name, x):
        w, b = (weights[f"text_model.{name}.{part}"] for part in ("weight", "bias"))
        return fn.layer_norm(x, w.shape, w, b) if w.dim() == 1 else x @ w.T + b

    ids = torch.tensor(pipeline.components.tokenizer(PROMPT, padding="max_length").input_ids)
    x = weights["text_model.embeddings.token_embedding.weight"][ids]
    assert (len(ids), ids[9]) == (77, 52)
    x[9] = torch.tensor([*VECTORS[0], *[0] * 8])
    x += weights["text_model.embeddings.position_embedding.weight"]
    normalized = apply_layer("encoder.layers.0.layer_norm1", x)
    heads = [
        apply_layer(f"encoder.layers.0.self_attn.{part}_proj", normalized).view(77, 2, -1).transpose(0, 1)
        for part in "qkv"
    ]
    x += apply_layer(
        "encoder.layers.0.self_attn.out_proj",
        fn.scaled_dot_product_attention(*heads, is_causal=True).transpose(0, 1).flatten(1),
    )
    inner = apply_layer("encoder.layers.0.mlp.fc1", apply_layer("encoder.layers.0.layer_norm2", x))
    x += apply_layer("encoder.layers.0.mlp.fc2", inner * (1.702 * inner).sigmoid())
    assert torch.allclose(pipeline.encode_prompts(VECTORS)[0], apply_layer("final_layer_norm", x), atol=1e-4)


@pytest.mark.parametrize("steps", ["2", "25"])
def test_identity_normals_expression_and_seed_each_change_the_image(tiny_diffusion, generator, monkeypatch, steps):
    monkeypatch.setenv("FACENYM_DIFFUSION_STEPS", steps)
    pipeline, (frontal, rotated), codes = (
        Pipeline(),
        (render_control(generator, yaw)[0] for yaw in (0, 0.5)),
        torch.zeros(5, 55),
    )
    assert (
        type(pipeline.components.scheduler).__name__
        == {"2": "LCMScheduler", "25": "DPMSolverMultistepScheduler"}[steps]
    )
    codes[4] = 1
    plain, same, *others = pipeline(
        10 * VECTORS[[0, 0, 1, 0, 0]], [frontal] * 3 + [rotated, frontal], 0, codes, None
    ).astype(int)
    assert np.abs(pipeline(10 * VECTORS, [frontal] * 2, 0, None, None) - np.array([plain, others[0]])).max() <= 1
    others.append(pipeline(10 * VECTORS[:1], [frontal], 1, None, None)[0])
    assert np.abs(plain - same).max() <= 1 < min(np.abs(plain - np.array(others)).max((1, 2, 3)))


@pytest.fixture
def model_directory(monkeypatch):
    """A temporary model directory with only MediaPipe's files."""
    Path("models").mkdir()
    for model in MODELS.values():
        if isinstance(model.source, MediaPipeWheel):
            shutil.copy(fetch_model(model), "models")
    monkeypatch.setenv("FACENYM_MODELS", "models")
    return Path("models")


def test_the_latent_watermark_alone_identifies_the_release(tiny_diffusion, model_directory, nym, alice, monkeypatch):
    pipeline = Pipeline()
    assert not (model_directory / LATENT_DECODER_FILE).exists()  # the bundled weights do not fit another base model
    vae, hosts = (
        pipeline.components.vae.requires_grad_(False),
        np.array([cv2.resize(alice.render_portrait(), (128, 128))]),
    )
    monkeypatch.setattr(latent, "_TARGET_PSNR_DB", 20)
    monkeypatch.setattr(latent, "_HOSTS_PER_SIGNATURE", 1)
    monkeypatch.setattr(latent, "_distort", lambda images, _: images)
    monkeypatch.setattr(latent.Trainer, "__iter__", iterate_fixed_steps)
    features = [load_features(vae, hosts[0], Path("cache"))]
    latent.save_watermark(*latent.fit_watermark(vae, features, hosts, Path("checkpoint"), 1), model_directory)
    marker = partial(anonymize_with_original, nym.run(Options(generator="diffusion", mode="portrait")))
    first, second = (marker(alice.render_portrait(), "alice") for _ in range(2))
    assert (first.unmarked_image != second.unmarked_image).any()
    for result in (first, second):
        soft_bits = nym.matcher.decode_face(result.unmarked_image, result.mesh)
        p_value, signature, _ = nym.matcher.search_signatures(soft_bits)
        assert p_value < 1e-9 and signature == result.release.signature
        # Anyone can copy this watermark, so the face must be the release's too.
        for shows_identity in (False, True):
            monkeypatch.setattr(type(nym.matcher), "shows_identity", lambda *_, verdict=shows_identity: verdict)
            assert bool(nym.matcher.find_match(soft_bits)) == shows_identity


@pytest.fixture(scope="module")
def vae_directory():
    return fetch_repository(LATENT_VAE, VAE_FILES).absolute()


def test_the_default_base_model_embeds_the_bundled_watermark_in_the_real_vae(
    vae_directory, tiny_diffusion, model_directory, generator, alice, monkeypatch
):
    for name, target in [(LATENT_VAE, vae_directory), (STABLE_DIFFUSION, tiny_diffusion["FACENYM_DIFFUSION_BASE"])]:
        (model_directory / name).parent.mkdir()
        (model_directory / name).symlink_to(target)
    monkeypatch.delenv("FACENYM_DIFFUSION_BASE")
    vae, signs = Pipeline().components.vae.requires_grad_(False), np.sign(VECTORS[:1, :128])
    features = load_features(vae, cv2.resize(alice.render_portrait(), (128, 128)), Path("cache"))
    with torch.no_grad():
        unmarked, marked = (
            to_images(latent._decode_features(vae, x))[0]
            for x in (features, load_active_encoder()(features, torch.tensor(signs)))
        )
    _, decoder = Watermarker(lambda: [bytes(32)]).decoders
    mesh = render_control(generator)[1]
    assert cv2.PSNR(unmarked, marked) > 38
    assert (np.sign(decoder(marked, mesh).bits) == signs).mean() > 0.95
    assert (np.sign(decoder(unmarked, mesh).bits) == signs).mean() < 0.65


def test_a_writer_keeps_its_dimensions_and_is_refused_in_another_vae(tiny_diffusion, model_directory):
    LatentWatermarkEncoder(16, 4, 32).save_weights(model_directory / LATENT_ENCODER_FILE)
    writer = load_active_encoder()
    assert (writer.mix.in_channels, writer.grid_size, writer.vae_repository) == (4, 32, None)
    with pytest.raises(ModelError, match="not trained in a VAE of 8 channels"):
        Pipeline()


def iterate_fixed_steps(run):
    """A fixed number of steps at the full rate, whatever the machine's speed."""
    for rate, peak in run._learning_rates:
        rate.fill_(peak)
    return iter([1.0] * 60)


def test_errors_name_missing_and_unsafe_weights(tiny_diffusion, monkeypatch):
    class UnsafePickle:
        def __reduce__(self):
            return Path.touch, (Path("ran").absolute(),)

    shutil.copytree(tiny_diffusion["FACENYM_ARC2FACE"], "copy")
    monkeypatch.setenv("FACENYM_ARC2FACE", "copy")
    Path("copy/encoder/pytorch_model.bin").write_bytes(pickle.dumps(UnsafePickle(), 2))
    with pytest.raises(ModelError, match="cannot be loaded"):
        Facenym().run(Options(generator="diffusion"))
    assert not Path("ran").exists()
    shutil.rmtree("copy/controlnet")
    with pytest.raises(ModelError, match=r"controlnet/config.json is missing; FACENYM_ARC2FACE"):
        Facenym().run(Options(generator="diffusion"))
    with pytest.raises(UsageError, match="--space arc2face"):
        Options(generator="diffusion", sampler="hsae")
