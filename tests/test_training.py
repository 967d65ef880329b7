"""Every recipe, end to end through the command, on a tiny synthetic data set."""

import json
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import PIL.Image
import pytest
import torch
from scipy.io import savemat
from scipy.special import gammaln, ive
from typer.testing import CliRunner

from facenym import Options
from facenym.cli import train as train_command
from facenym.cli.app import app
from facenym.errors import UsageError
from facenym.evaluation.methods import ABLATIONS
from facenym.generators.fiva.generator import FivaGenerator
from facenym.generators.inpaint.prior import IdentityPrior
from facenym.generators.mesh.generator import IdentitySpec, MeshGenerator
from facenym.generators.mesh.synthetic_subject import SyntheticSubject
from facenym.identity.samplers import find_sampler
from facenym.identity.vmf import sample_vmf
from facenym.models.registry import DEFAULT_DETECTOR, MODELS
from facenym.models.runtime import LiteNetwork, OnnxNetwork
from facenym.nn.bottleneck_recognizer import BottleneckRecognizer, split_activations
from facenym.nn.tensors import to_tensor
from facenym.training.data import scenes
from facenym.training.data.datasets import Corpus
from facenym.training.export import export_onnx
from facenym.training.muon import Muon
from facenym.training.quantization import quantize_static, store_weights_as_fp16
from facenym.training.recipes import hsae, latent
from facenym.training.recipes.inpainter.anomaly_loss import PositionGaussians
from facenym.training.recipes.inpainter.appearance_losses import compute_mouth_loss, compute_seam_loss
from facenym.training.recipes.inpainter.identity_losses import compute_identity_loss
from facenym.training.recipes.inpainter.mesh_loss import MeshNetwork
from facenym.training.recipes.inpainter.samples import FaceSampler, InpainterBatches
from facenym.training.soap import Soap
from facenym.training.teachers import OnnxRecognizer
from facenym.training.trainer import Trainer
from facenym.types import Traits


@pytest.fixture(scope="module")
def data(tmp_path_factory, generator):
    root, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)

    def save_image(name, pixels):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        PIL.Image.fromarray(pixels).save(root / name)

    for person in range(24):
        subject = SyntheticSubject(generator, person, person % 2, 20 + 2 * person, person % 7)
        for index in range(8):
            photo = subject.render_portrait(*rng.normal(0, 4, 3), smile=rng.uniform(0, 1.3))
            save_image(f"celeba/{person}_{index}.jpg", cv2.resize(photo, (200, 200), interpolation=cv2.INTER_AREA))
            if index < 3:
                save_image(f"synthetic/{'generated-faces' if index else 'wild'}/{person}_{index}.jpg", photo)
    for name in ["fairface/train/1.jpg", "utkface/30_1_0_1.jpg", "cfp/1.jpg"]:
        save_image(name, photo)
    (root / "fairface/fairface_label_train.csv").write_text("file,age,gender,race\ntrain/1.jpg,Oct-19,Male,Indian\n")
    save_image(
        "wider/scene.jpg", np.hstack([photo, photo])
    )  # the second face has no label, so it is mined as a negative
    files, boxes, events = (np.empty((1, 1), object) for _ in range(3))
    files[0, 0], boxes[0, 0] = np.array([["scene"]], object), events
    events[0, 0] = np.array([[130, 140, 250, 310]])
    savemat(root / "wider/wider_face_train.mat", {"file_list": files, "face_bbx_list": boxes})
    save_image("sharp/1.jpg", photo)
    save_image("masks/images/1.jpg", photo)
    save_image("masks/masks/1.png", np.pad(np.ones((300, 240), np.uint8), [(130, 82), (136, 136)]))
    for name, color in [("glasses/1.png", [20, 20, 20, 255]), ("things/hand.png", [220, 170, 145, 255])]:
        save_image(f"occluders/{name}", np.full((40, 90, 4), color, np.uint8))
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(3, 8, 16, 16), torch.nn.PReLU(8), torch.nn.Flatten(), torch.nn.Linear(8 * 49, 256)]
    export_onnx(torch.nn.Sequential(*layers), torch.zeros(1, 3, 112, 112), ["embedding"], root / "teacher.onnx")
    return root


def run_recipe(recipe, data, *flags):
    arguments = [
        "train",
        recipe,
        data,
        "--work",
        data / "work",
        "--minutes",
        0.02,
        "--labeller",
        DEFAULT_DETECTOR,
        *flags,
    ]
    assert CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).exit_code == 0


def train_model(recipe, data, *flags):
    run_recipe(recipe, data, *flags)
    (path,) = (data / "work/weights").glob(f"{recipe}-1.*")
    return replace(MODELS[path.stem], source=path, sha256=None)


@pytest.fixture(scope="module")
def trained_recognizer(data):
    return train_model("recogniser", data, "--teacher", data / "teacher.onnx")


@pytest.fixture(scope="module")
def block_teacher(data):
    torch.manual_seed(0)
    teacher = BottleneckRecognizer().requires_grad_(False)
    for parameter in teacher.parameters():  # the exporter would join equal ones with Identity nodes
        parameter += 1e-3 * torch.randn_like(parameter)
    export_onnx(teacher, torch.zeros(1, 3, 112, 112), ["embedding"], data / "blocks.onnx")
    return data / "blocks.onnx"


def assert_shipped_output_shapes(model, shape):
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    new, shipped = (OnnxNetwork(entry)(pixels) for entry in (model, MODELS[model.name]))
    assert [x.shape for x in new] == [x.shape for x in shipped]
    assert all(np.isfinite(x).all() for x in new)


def test_perception_recipes(data, trained_recognizer, monkeypatch):
    monkeypatch.setattr(scenes, "_CROWD_HEAD_COUNT", 20)
    detector = train_model("detector", data)
    assert_shipped_output_shapes(detector, (96, 160, 3))
    detector.source.write_bytes(MODELS[DEFAULT_DETECTOR].source.read_bytes())  # a second of training proposes nothing
    assert_shipped_output_shapes(train_model("verifier", data), (64, 64, 3))
    assert_shipped_output_shapes(trained_recognizer, (112, 112, 3))


def test_generator_recipes(data, trained_recognizer, monkeypatch, alice, analyze_face):
    overrides = {
        "data.selection.HAIR_COMPONENT_COUNTS": (6, 2),
        "recipes.sketcher.batches.HAIR_COMPONENT_COUNTS": (6, 2),
        "data.selection._SHAPE_COUNT": 6,
        "recipes.sketcher._PRIOR_EXAMPLE_COUNT": 500,
    }
    for name, value in overrides.items():
        monkeypatch.setattr(f"facenym.training.{name}", value)
    head, sketcher = train_model("head", data), train_model("sketcher", data, "--teacher", data / "teacher.onnx")
    generator = MeshGenerator(head, sketcher, train_model("restorer", data))
    first, second = (
        generator.create_appearance(IdentitySpec(vector, Traits(1, 30, np.eye(7)[0]), 0)) for vector in np.eye(512)[:2]
    )
    assert (first.textures != second.textures).any()
    assert generator.render_portrait(generator.head.mean, generator.upscale_appearance(first))[0].shape == (512, 512, 3)
    assert_shipped_output_shapes(train_model("parser", data), (96, 96, 3))
    for side in (128, 256):
        fiva = FivaGenerator(train_model("fiva", data, "--teacher", data / "teacher.onnx", "--side", side))
        identity = IdentitySpec(np.eye(512)[0], Traits(1, 30, np.eye(7)[0]), 0)
        photo, face = alice.render_portrait(), analyze_face(alice.render_portrait())
        fiva.render_in_place(photo, face.mesh, face.parsing, fiva.create_appearance(identity)).paste(photo)
        assert 10 < cv2.PSNR(photo, alice.render_portrait()) < 35
    monkeypatch.setattr("facenym.training.recipes.unmasker._PAIRS_PER_GENERATOR", 2)
    assert_shipped_output_shapes(train_model("unmasker", data), (112, 112, 3))
    monkeypatch.setattr("facenym.training.recipes.classifier._PAIR_COUNTS", {"inpaint": 2, "mesh": 2})
    monkeypatch.setattr("facenym.training.recipes.classifier._CALIBRATION_PAIR_COUNT", 2)
    assert_shipped_output_shapes(train_model("classifier", data), (112, 112, 3))
    with np.load(data / "work/weights/discriminant-1.npz") as arrays:
        assert arrays["matrix"].shape == (129, 129) and np.isfinite(arrays["matrix"]).all() and arrays["matrix"].any()


def test_inpainter_recipe_continues_from_the_shipped_weights(data, block_teacher, monkeypatch):
    overrides = {
        "_OWN_COUNT": 1,
        "_PAIR_COUNT": 1,
        "_CARICATURE_BATCH_COUNT": 1,
        "anomaly_loss._BATCH_COUNT": 1,
        "calibration._BATCH_COUNT": 3,
        "samples._DATASET_FRACTIONS": {"synthetic": 1, "sharp": 1, "utkface": 1},
    }
    for name, value in overrides.items():
        monkeypatch.setattr(f"facenym.training.recipes.inpainter.{name}", value)
    trained = train_model("inpainter", data, "--teacher", block_teacher, "--teacher", data / "teacher.onnx")
    rng = np.random.default_rng(0)
    inputs = {
        name: rng.normal(0, 0.1, (1, size)).astype("f4")
        for name, size in [("identity", 128), ("traits", 9), ("attributes", 9)]
    }
    inputs["planes"] = rng.integers(256, size=(1, 16, 128, 128), dtype=np.uint8)
    new, shipped = (onnxruntime.InferenceSession(model.source) for model in (trained, MODELS["inpainter-1"]))
    outputs = [new.run(None, inputs | {"size_px": np.array(size, "f4")})[0] for size in (30, 100, 900)]
    assert [output.shape[2] for output in outputs] == [64, 128, 256]
    expected = shipped.run(None, inputs | {"size_px": np.array(256, "f4")})[0]
    assert np.abs(outputs[2] - expected).mean() < 0.05 * expected.std()
    prior = IdentityPrior.load(data / "work/weights/prior-1.npz")
    shipped_prior = IdentityPrior.load(MODELS["prior-1"].source)
    assert [x.shape for x in vars(prior).values()] == [x.shape for x in vars(shipped_prior).values()]
    assert all(np.isfinite(x).all() and x.any() for x in vars(prior).values())
    assert np.square(prior.projection).sum() == pytest.approx(128, rel=0.2)


def test_a_pair_of_inpainter_rows_shares_its_scene_but_not_its_identity(data, generator, monkeypatch):
    monkeypatch.setattr("facenym.training.recipes.inpainter.samples._DATASET_FRACTIONS", {"synthetic": 1})
    sampler = FaceSampler(Corpus(data, data / "work", MODELS[DEFAULT_DETECTOR]), generator.head)
    torch.manual_seed(0)
    batch = next(iter(InpainterBatches(sampler, IdentityPrior.load(MODELS["prior-1"].source), 1, 2)))
    first, second = slice(1, 3), slice(3, 5)
    assert batch["image"][first].equal(batch["image"][second]) and not batch["image"][1].equal(batch["image"][2])
    assert torch.linalg.vecdot(batch["identity"][first], batch["identity"][second]).max() < 0.5
    assert not batch["offsets"][0].any()
    assert (batch["offsets"][first] - batch["offsets"][second]).abs().amax((1, 2)).min() > 0.005


def test_the_identity_loss_penalizes_what_two_faces_of_one_scene_share():
    targets, weights, axes = torch.eye(4)[:2], torch.ones(2), torch.eye(4)
    shared, separate = (0.6 * targets + 0.8 * axes[indices] for indices in ([2, 2], [2, 3]))
    losses = [compute_identity_loss(x, targets, weights) for x in (targets, separate, shared)]
    assert losses[0] + 0.2 < losses[1] < losses[2] - 0.2


def test_the_anomaly_loss_penalizes_only_features_that_are_rarer_than_the_real_ones():
    torch.manual_seed(0)
    stds = torch.tensor([[1, 0.1], [0.1, 1]]).view(2, 1, 2)
    loss, real = PositionGaussians(stds * torch.randn(500, 2, 1, 2)), stds[None]
    assert loss(real, 0.5 * real) == 0
    assert loss(real, -real) < 0.05 < 1 < loss(real, real.flip(3))


def test_the_seam_loss_penalizes_a_change_at_the_edge_of_the_hole_only():
    real, at_edge, at_center = torch.zeros(3, 1, 3, 128, 128)
    alpha = torch.zeros(1, 1, 128, 128)
    alpha[..., 16:112, 16:112] = at_edge[..., 16:24, 40:88] = at_center[..., 40:88, 40:88] = 1
    assert compute_seam_loss(real, at_center, alpha) == 0 < compute_seam_loss(real, at_edge, alpha)


def test_the_mouth_loss_compares_colors_wherever_the_drawn_mouth_is():
    real, masks = torch.zeros(1, 3, 32, 32), torch.zeros(1, 2, 32, 32)
    real[..., 10:13, 4:24], masks[:, 0, 10:16, 4:24], masks[:, 1, 14:20, 4:24] = 1, 1, 1
    moved, gray = real.roll(4, 2), masks[:, 1:].expand_as(real) / 2
    assert compute_mouth_loss(real, moved, masks) == pytest.approx(0, abs=1e-4)
    assert compute_mouth_loss(real, gray, masks) > 10
    assert compute_mouth_loss(real, gray, 0 * masks) == 0


def test_the_mesh_loss_uses_the_points_of_the_mesh_model(alice):
    image = cv2.resize(alice.render_portrait(), (192, 192), interpolation=cv2.INTER_AREA)
    expected = LiteNetwork(MODELS["mesh"])(image)[0].reshape(-1, 3)[:, :2]
    assert MeshNetwork()((to_tensor(image[None]) + 1) / 2)[0].numpy() == pytest.approx(expected, abs=0.01)


def test_diffusion_recipes(data, tiny_diffusion, nym, alice, monkeypatch):
    sizes = {"_HELD_OUT_FACE_COUNT": 1, "_FEATURE_FACE_COUNT": 2, "_FEATURE_SIZE_PX": 128, "_PORTRAIT_SIZE_PX": 128}
    for name, value in sizes.items():
        monkeypatch.setattr(latent, name, value)
    run_recipe("latent", data, "--vae", tiny_diffusion["FACENYM_DIFFUSION_BASE"] / "vae")
    scores = json.loads((data / "work/weights/latent-mark.json").read_text())
    assert {"SSIM", "untouched", "JPEG 50"} < scores.keys() and scores["PSNR"] == pytest.approx(42, abs=2)
    run_recipe("anchors", data, "--space", "arc2face")
    options = Options(generator="diffusion-mesh", sampler=f"anchor={data}/work/weights/anchors-1-arc2face.npz")
    assert nym.anonymize_image(alice.render_portrait(), options).faces[0].verdict == "replaced"


@pytest.mark.parametrize(("recipe", "sampler"), [("hsae", "hsae"), ("mixer", "mixer"), ("anchors", "anchor")])
def test_sampler_recipes(data, trained_recognizer, recipe, sampler):
    sample = find_sampler(f"{sampler}={train_model(recipe, data).source}")
    first, second = (sample(np.eye(512)[0], 0, np.random.default_rng(key)) for key in (0, 1))
    assert first @ first == pytest.approx(1, abs=1e-4)
    assert (first != second).any()
    for ablation in ABLATIONS.get(recipe, [])[:1]:
        run_recipe(recipe, data, "--ablation", ablation)
        ablated = find_sampler(f"{sampler}={data}/work/weights/{recipe}-{ablation}.onnx")
        embedding = ablated(np.eye(512)[0], 0, np.random.default_rng(0))
        assert embedding @ embedding == pytest.approx(1, abs=1e-4)
        assert (embedding != first).any()


def test_approximate_vmf_matches_exact_sampler():
    torch.manual_seed(0)
    rng, center = np.random.default_rng(0), np.eye(64)[0]
    exact = np.array([sample_vmf(center, 50, rng)[0] for _ in range(3000)])
    samples, divergence = hsae.sample_approximate_vmf(
        torch.tensor(center).expand(3000, -1), torch.full((3000, 1), 50.0)
    )
    assert (samples[:, 0].mean(), samples[:, 0].std()) == pytest.approx((exact.mean(), exact.std()), abs=0.01)
    log_normalizer = np.log(ive(31, 50)) + 50 - 31 * np.log(25) + gammaln(32)
    assert divergence == pytest.approx(50 * exact.mean() - log_normalizer, rel=0.03)


def test_trainer_converges_and_resumes_from_checkpoint():
    def create_trainer():
        network = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(network.parameters(), 0.1, fused=True)
        return network, optimizer, Trainer(Path("run.pt"), 0.01, {"network": network, "optimizer": optimizer})

    network, optimizer, trainer = create_trainer()
    for _ in trainer:
        trainer.minimize(optimizer, error=(network(torch.ones(1)) - 3).square().sum())
    restored, _, resumed = create_trainer()
    assert (resumed.step, list(resumed)) == (trainer.step, [])
    assert restored(torch.ones(1)).item() == pytest.approx(3, abs=0.1)


@pytest.fixture
def small_network():
    torch.manual_seed(0)
    network = torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, 16, 16), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(8 * 49, 32)
    )
    export_onnx(network, torch.zeros(1, 3, 112, 112), ["embedding"], Path("network.onnx"))
    return network


def test_onnx_recognizer_matches_outputs_and_gradients(small_network):
    images = torch.randn(2, 3, 112, 112, requires_grad=True)
    actual, expected = (
        OnnxRecognizer(Path("network.onnx"))(images),
        torch.nn.functional.normalize(small_network(images)),
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output.sum(), images) for output in (actual, expected)))


@pytest.mark.parametrize("use_int8", [False, True])
def test_compression_shrinks_file_and_preserves_output(small_network, use_int8):
    path, images = Path("network.onnx"), to_tensor(torch.randint(256, (8, 112, 112, 3)))
    original_size = path.stat().st_size
    quantize_static(path, images, ()) if use_int8 else store_weights_as_fp16(path)
    (actual,) = onnxruntime.InferenceSession(path).run(None, {"image": images[:1].contiguous().numpy()})
    assert path.stat().st_size < 0.6 * original_size
    assert actual == pytest.approx(small_network(images[:1]).detach().numpy(), abs=0.03 if use_int8 else 1e-3)


def test_muon_matches_torch_on_matrices():
    torch.manual_seed(0)
    actual, expected = (torch.zeros(16, 32, requires_grad=True) for _ in range(2))
    optimizers = Muon([actual], 0.1, 0.05), torch.optim.Muon([expected], 0.1, 0.05, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        actual.grad = torch.randn_like(actual)
        expected.grad = actual.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (actual - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("shape", [(16, 8), (16, 8, 1, 1), (16, 2, 2, 2)])
def test_soap_solves_an_ill_conditioned_regression_that_adam_does_not(shape):
    torch.manual_seed(0)
    inputs = torch.randn(256, 16) * torch.logspace(0, -2, 16) @ torch.linalg.qr(torch.randn(16, 16))[0]
    expected, errors = torch.randn(16, 8), []
    for create_optimizer in (Soap, torch.optim.Adam):
        weights = torch.zeros(shape, requires_grad=True)
        optimizer = create_optimizer([weights], 0.05)
        for _ in range(200):
            optimizer.zero_grad()
            (inputs @ (weights.flatten(1) - expected)).square().mean().backward()
            optimizer.step()
        errors.append((weights.flatten(1) - expected).norm() / expected.norm())
    assert errors[0] < 0.1 < errors[1]


def test_split_activations_keep_the_embedding():
    torch.manual_seed(0)
    network, crop = BottleneckRecognizer(), torch.randn(1, 3, 112, 112)
    expected = network(crop)
    split_activations(network)
    assert not any(isinstance(module, torch.nn.PReLU) for module in network.modules())
    torch.testing.assert_close(network(crop), expected)


@pytest.mark.parametrize("recipe", ["recogniser-2", "inpainter"])
def test_a_teacher_without_blocks_is_a_usage_error(data, recipe):
    with pytest.raises(UsageError, match="must be a 112 px MobileFaceNet"):
        train_command.train(recipe, data, teacher=[data / "teacher.onnx"])


def test_the_second_recognizer_is_distilled_from_a_teacher_with_its_blocks(data, block_teacher):
    run_recipe("recogniser-2", data, "--teacher", block_teacher)
    trained = replace(MODELS["recogniser-2"], source=data / "work/weights/recogniser-2.onnx", sha256=None)
    assert_shipped_output_shapes(trained, (112, 112, 3))


def test_unsupported_teacher_is_a_usage_error(data):
    export_onnx(torch.nn.Sigmoid(), torch.zeros(1, 3, 112, 112), ["embedding"], Path("sigmoid.onnx"))
    with pytest.raises(UsageError, match="not Sigmoid"):
        train_command.train("sketcher", data, teacher=[Path("sigmoid.onnx")])
