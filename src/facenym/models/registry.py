"""One record per model: its source, hash, license and input range."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from facenym.errors import UsageError

WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"

type ModelTask = Literal[
    "detector", "verifier", "mesh", "recogniser", "comparator", "parser", "sampler", "generator", "labeller", "judge"
]

ARC2FACE = "FoivosPar/Arc2Face"
STABLE_DIFFUSION = "stable-diffusion-v1-5/stable-diffusion-v1-5"
LCM_LORA = "latent-consistency/lcm-lora-sdv1-5"
OVERRIDE_VARIABLES = {ARC2FACE: "FACENYM_ARC2FACE", STABLE_DIFFUSION: "FACENYM_DIFFUSION_BASE", LCM_LORA: "FACENYM_LCM"}
"""By repository: the environment variable that replaces it with another repository or a local directory."""
LATENT_VAE = "stabilityai/sd-vae-ft-mse"
"""Stable Diffusion 1.5's VAE with a fine-tuned decoder. The latent space is the same."""
VAE_FILES = ("config.json", "diffusion_pytorch_model.safetensors")
LATENT_ENCODER_FILE = "latent-writer.safetensors"
LATENT_DECODER_FILE = "latent-reader.onnx"


@dataclass(frozen=True)
class HubFile:
    """The file `filename` in the Hugging Face repository `repo_id`."""

    repo_id: str
    filename: str


@dataclass(frozen=True)
class MediaPipeWheel:
    """The file `member` under `mediapipe/modules` in MediaPipe's wheel."""

    member: str


@dataclass(frozen=True)
class Model:
    """The record of one weights file. Its content is verified unless `sha256` is None."""

    name: str
    task: ModelTask
    source: Path | HubFile | MediaPipeWheel
    sha256: str | None
    license: str
    input_range: tuple[float, float] = (-1, 1)
    """The input values of black and of white."""
    match_threshold: float = 0.45
    """For a recognizer, the minimum cosine similarity of two faces of one person."""


_BUNDLED_FILES: list[tuple[str, ModelTask, str]] = [
    ("detector-1.onnx", "detector", "36b0b0e70b4e0e58380e146be969ef6640640b793f9186bef818cdb56d9f80a5"),
    ("verifier-1.onnx", "verifier", "3d6df99c03efd9ddade661a2f045d0dbb687a3886c998ffdc135a76f2dbd4bb4"),
    ("recogniser-1.onnx", "recogniser", "59bb0f31059fcf4308de655d272f6bfac20ce1946a221fca17c6626418a76007"),
    ("comparator-1.npz", "comparator", "632fc207a09abbf937e992978598497150ca9bbc559eb6dabc8fe4c4f4abb4aa"),
    ("recogniser-2.onnx", "recogniser", "9d822cc8af617525d9d294173f67ebbf25823ef187a00de9464803bac2a4937b"),
    ("comparator-2.npz", "comparator", "a88f9e7bea2b39c8ba426bfd57f683325d1cb20139a340d73588ea0cba3f814c"),
    ("parser-1.onnx", "parser", "8c089cd059dc4dbfaa14095cffc3b4aa7014601d96f7314b595cb8cc151c71e7"),
    ("hsae-1.onnx", "sampler", "0209a6a7d6138cbdfaa6e5b15ce880847141e633112e6d62c01d19d3bcabbeec"),
    ("mixer-1.onnx", "sampler", "ebeffb0b29edc203e47043d272156b32a7db4ab158b85f18128f9873368aefb5"),
    ("anchors-1.npz", "sampler", "83611fde3a753d59556fc50c648d27b54514d4ca0ab468d58b6b7afae9ddaecb"),
    ("head-1.npz", "generator", "3658baf8b9c19dac44a52d3c328f2d0760bf3b214818c7e93d9f3dd736851dd0"),
    ("sketcher-1.onnx", "generator", "01d477c1e04f410efddcbf8fee44ce0593a44251491fd8126580b3e7dd9339a6"),
    ("inpainter-1.onnx", "generator", "82710c18ba625452bd6644ad05d00216ec2dd25f4af6d54671c7fd2ce5e697d8"),
    ("prior-1.npz", "generator", "10a1d9d636799405b01720d31a37a0c42fac7786fb062c3530f832544529b79c"),
    ("fiva-1.onnx", "generator", "f5c0cb89e17f845c395f68c92004a48bbaaa244f65d60633d375644d7bf31776"),
    ("unmasker-1.onnx", "judge", "42608c82e6b058f428ef75cf27c8e321cb74065d07331064144d588359826036"),
    ("classifier-1.onnx", "judge", "14f3398f57112dfe427f116975afc5fd0f7463c6395ba5dec30fecea83b65c37"),
    ("discriminant-1.npz", "judge", "1635adf45ae778d6baaa1b3fac01319abeab7065055a95f576efb384046671f7"),
    ("restorer-1.onnx", "generator", "8a71ddac2b53071db66a9706c1f02e1d7286f8b69089b6469daf9dfdef8d76a2"),
    ("vae-writer-1.safetensors", "generator", "5e8d4a89403ecf5000caae8c79bdb12b766f8039fd4cc0209717919f0927a13d"),
    ("vae-reader-1.onnx", "judge", "0716c63a5f5f38714b63990f29062b19ac40b54541dcd4bed0eb4b0b1a5ecdbf"),
]
_BUNDLED_LICENSE = "Apache-2.0; trained on research data, see its card"
_UPSTREAM_LICENSE = "see its source"

MODELS = {
    model.name: model
    for model in [
        *(
            Model(Path(filename).stem, task, WEIGHTS_DIRECTORY / filename, sha256, _BUNDLED_LICENSE)
            for filename, task, sha256 in _BUNDLED_FILES
        ),
        Model(
            "mesh",
            "mesh",
            MediaPipeWheel("face_landmark/face_landmark.tflite"),
            "1055cb9d4a9ca8b8c688902a3a5194311138ba256bcc94e336d8373a5f30c814",
            "Apache-2.0",
            (0, 1),
        ),
        Model(
            "iris",
            "mesh",
            MediaPipeWheel("iris_landmark/iris_landmark.tflite"),
            "d1744d2a09c25f501d39eba4faff47e53ecca8852c5ce19bce8eeac39357521f",
            "Apache-2.0",
            (0, 1),
        ),
        Model(
            "selfie",
            "labeller",
            MediaPipeWheel("selfie_segmentation/selfie_segmentation.tflite"),
            "9ee168ec7c8f2a16c56fe8e1cfbc514974cbbb7e434051b455635f1bd1462f5c",
            "Apache-2.0",
            (0, 1),
        ),
        Model(
            "yunet",
            "detector",
            HubFile("opencv/face_detection_yunet", "face_detection_yunet_2023mar.onnx"),
            "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4",
            "MIT",
            (0, 255),
        ),
        Model(
            "yunet-n",
            "detector",
            WEIGHTS_DIRECTORY / "yunet-n.onnx",
            "104ee26c71d5c270ce79a6b3dced91c91013260d29a6bf18f9296c5b8c4c2b12",
            "BSD-3-Clause",
            (0, 255),
        ),
        Model(
            "yunet-s",
            "detector",
            WEIGHTS_DIRECTORY / "yunet-s.onnx",
            "daede24002cc8590f457998cc5e6c9e8b82f45f6bd969506a8913cd4ed10a2d3",
            "BSD-3-Clause",
            (0, 255),
        ),
        Model(
            "centerface",
            "verifier",
            WEIGHTS_DIRECTORY / "centerface.onnx",
            "9d7924d99fce241e875cf9068e3f10062b58b91d32a43a2240732a1f1ad62acf",
            "MIT",
            (0, 255),
        ),
        Model(
            "sface",
            "recogniser",
            HubFile("opencv/face_recognition_sface", "face_recognition_sface_2021dec.onnx"),
            "0ba9fbfa01b5270c96627c4ef784da859931e02f04419c829e83484087c34e79",
            "Apache-2.0",
            (0, 255),
        ),
        Model("arc2face", "recogniser", HubFile(ARC2FACE, "arcface.onnx"), None, _UPSTREAM_LICENSE),
        Model("auraface", "recogniser", HubFile("fal/AuraFace-v1", "glintr100.onnx"), None, "Apache-2.0"),
        Model(
            "adaface",
            "judge",
            HubFile("minchul/cvlface_adaface_ir101_webface12m", "model.safetensors"),
            None,
            _UPSTREAM_LICENSE,
        ),
    ]
}

DEFAULT_DETECTOR = "detector-1"
DEFAULT_RECOGNIZER = "recogniser-2"
"""Decides who is who, unless the user names another recognizer."""
STEERING_RECOGNIZER = "recogniser-1"
"""Estimates traits and follows tracks, at half the cost. The samplers and generators work in its embedding space."""
COMPARATORS = {"recogniser-1": "comparator-1", "recogniser-2": "comparator-2"}
"""The model that calibrates each bundled recognizer."""


def compute_file_digest(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def find_model(name: str, task: ModelTask) -> Model:
    """Return the model for `task` that `name` specifies, or raise UsageError.

    `name` is `NAME`, `FILE.onnx`, `NAME=FILE.onnx` (a file with the input range of NAME) or `hf:OWNER/REPO/FILE`.
    """
    models = {model.name: model for model in MODELS.values() if model.task == task}
    if name in models:
        return models[name]
    if name.startswith("hf:") and name.count("/") >= 2:
        owner, repository, filename = name.removeprefix("hf:").split("/", 2)
        return Model(name, task, HubFile(f"{owner}/{repository}", filename), None, _UPSTREAM_LICENSE)
    base_name, _, filename = name.partition("=")
    path = Path(filename if base_name in models else name).expanduser().resolve()
    if not path.is_file():
        raise UsageError(f"unknown {task} {name!r}; expected one of {', '.join(models)}, or an ONNX file")
    if base_name in models:
        return Model(f"{base_name}={path}", task, path, None, models[base_name].license, models[base_name].input_range)
    return Model(str(path), task, path, None, _UPSTREAM_LICENSE)
