import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest
import torch
from safetensors.torch import save_file
from synthetic_videos import make_scene, write_video
from torch import nn

import facenym
from facenym import ModelError, Study, UsageError
from facenym.evaluation.dataset import load_dataset
from facenym.evaluation.methods import build_methods
from facenym.evaluation.metrics.demographics import read_labels
from facenym.evaluation.metrics.recognizers import EvaluationRecognizer
from facenym.generators.mesh.synthetic_subject import SyntheticSubject
from facenym.geometry import ARCFACE_POINTS
from facenym.models.registry import DEFAULT_RECOGNIZER, MODELS
from facenym.training.export import export_onnx

NAMES = ["Ana", "Bo", "Cy", "<i>Di"]


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory, generator):
    directory = tmp_path_factory.mktemp("<b>people")
    for index, name in enumerate(NAMES):
        subject = SyntheticSubject(generator, index, index % 2, 25 + 10 * index, index)
        (directory / name).mkdir()
        for k, (yaw, smile) in enumerate([(-10, 0), (12, 1)], 1):
            small = cv2.resize(subject.render_portrait(yaw, smile=smile), (256, 256), interpolation=cv2.INTER_AREA)
            PIL.Image.fromarray(small).save(directory / name / f"{name}_{k:04}.jpg")
    (directory / "Bo/broken.jpg").write_bytes(b"")
    return directory


def test_command_measures_both_modes_and_the_baselines(run_cli, dataset_directory):
    export_onnx(
        nn.Sequential(nn.Conv2d(3, 4, 99, 99), nn.Flatten()), torch.zeros(1, 3, 299, 299), ["pool"], Path("i.onnx")
    )
    process = run_cli("evaluate", dataset_directory, "-o", "out", "--inception", "i.onnx")
    assert (process.returncode, process.stderr) == (0, "")
    results = json.loads(Path("out/results.json").read_text())
    methods = results["methods"]
    assert list(methods) == ["real photos", "inplace vmf", "portrait vmf", "blur", "pixelate"]
    assert (results["photos"], results["people"], results["left_out"]) == (8, 4, ["Bo/broken.jpg"])
    for scores in (methods["inplace vmf"], methods["portrait vmf"]):
        identity_scores = scores["judges"][DEFAULT_RECOGNIZER]
        assert (identity_scores["eer"], scores["detected"]) == (0, 1)
        assert identity_scores["sim"] < 0.2
        assert identity_scores["odv"] > 50
        assert scores["yaw_error"] < 4
        assert scores["expression"] > 0.6
        assert 0 < scores["fd_dinov2"] < methods["pixelate"]["fd_dinov2"]
        assert scores["fid"] > 0
        assert [group["photos"] for group in scores["groups"]["sex"].values()] == [4, 4]
    html = Path("out/report.html").read_text()
    assert all(f"Table {index}." in html for index in range(7, 12))
    assert html.count("<img") == 2 + 4
    assert "&lt;b&gt;people" in html
    assert "<b>people" not in html
    assert not Path("vault").exists()
    assert run_cli("evaluate", dataset_directory, "-o", "out").returncode == 2


def test_external_output_is_scored_in_any_format_and_with_missing_files(run_cli, dataset_directory, save_image):
    for file in sorted(dataset_directory.rglob("*_000?.jpg"))[1:]:
        save_image(
            Path("copy", file.relative_to(dataset_directory)).with_suffix(".png"), np.array(PIL.Image.open(file))
        )
    Path("pairs.txt").write_text("1\t1\nAna\t1\t2\nAna\t1\tBo\t2\n")
    arguments = ["--anonymized", "copy", "--anonymized", "copy", "--no-realism", "--no-baselines", "--json"]
    (results,) = run_cli("evaluate", dataset_directory, *arguments).rows
    copy = results["methods"]["copy"]
    assert list(results["methods"]) == ["real photos", "copy"]
    assert (copy["written"], copy["yaw_error"], copy["expression"]) == pytest.approx((7 / 8, 0, 1), abs=1e-4)
    assert [copy["judges"][DEFAULT_RECOGNIZER][name] for name in ("iar", "div", "link_auc")] == [0, 0, 1]
    (paired,) = run_cli("evaluate", dataset_directory, *arguments, "--pairs", "pairs.txt", "--overwrite").rows
    assert (paired["photos"], paired["pairs"]) == (3, 2)


def test_undetected_face_is_scored_instead_of_excluded(save_image):
    image = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    save_image("people/a/0.png", image)
    study = Study(modes=["inplace"], baselines=False)
    (method,) = build_methods(study)
    (output,) = method.anonymizers[0](load_dataset(Path("people"), study, Path("out")), np.zeros((1, 4)))
    assert np.array_equal(output, image)


def test_ablations_fill_tables_10_and_11(dataset_directory):
    Path("ablated").mkdir()
    for name in ["hsae-kl", *(f"mixer-without-{loss}" for loss in ("ano", "div", "intra", "inter"))]:
        shutil.copy(MODELS[f"{name.split('-')[0]}-1"].source, f"ablated/{name}.onnx")
    study = Study(
        modes=["portrait"],
        generators=["mesh"],
        samplers=[],
        ablations="ablated",
        photos=3,
        baselines=False,
        realism=False,
    )
    assert len(facenym.evaluate(dataset_directory, "out", study)["methods"]) == 1 + 2 + 6
    tables = Path("out/report.html").read_text().partition("Table 10.")[2].partition("By group")[0]
    assert tables.count('<th scope="row">portrait') == tables.count('<th scope="row">paper') == 7


@pytest.mark.parametrize(
    ("encoding", "delimiter", "newline"),
    [("utf-8", "\t", "\n"), ("utf-8-sig", ";", ";\r\n"), ("utf-16", "\t", "\r\n"), ("utf-8", "  ", "\r")],
)
def test_pairs_file_accepts_any_encoding_delimiter_and_newline(dataset_directory, encoding, delimiter, newline):
    rows = ["2 1", "Ana 1 2", "Ana 1 Bo 2", "", "Cy 1 2", "Cy 2 Bo 1"]
    Path("pairs.txt").write_bytes("".join(row.replace(" ", delimiter) + newline for row in rows).encode(encoding))
    dataset = load_dataset(dataset_directory, Study(pairs="pairs.txt", folds=[2]), Path("out"))
    assert [[dataset.files[k].stem for k in pair] for pair in dataset.pairs] == [
        ["Cy_0001", "Cy_0002"],
        ["Cy_0002", "Bo_0001"],
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pairs": "pairs.txt"}, "Zed_0001"),
        ({"pairs": "pairs.txt", "folds": [2]}, "has folds 1 to 1"),
        ({"labels": "labels.csv"}, "no row for"),
        ({"labels": "pairs.txt"}, "not FairFace's"),
        ({"samplers": ["best"]}, "sampler must be"),
        ({"recognisers": ["facenet"]}, "facenet=FILE"),
        ({"others": {"tool": ["."]}, "realism": False}, "no image with the relative path"),
    ],
)
def test_usage_error_names_its_cause(dataset_directory, options, message):
    Path("pairs.txt").write_text("Ana 1 2\nZed 1 2\n")
    Path("labels.csv").write_text("file,age,gender,race\nx.jpg,20-29,Male,Indian\n")
    with pytest.raises(UsageError, match=message):
        facenym.evaluate(dataset_directory, "out", Study(**options))


def test_labels_exported_by_a_spreadsheet_are_parsed():
    Path("l.csv").write_text("\ufeffFile;Age;Gender;Race\r\na\\1.jpg;Oct-19;Female;Black\r\n2.jpg;40-49;Male;White\r\n")
    labels = {name: (x.feminine, x.age, x.groups.argmax()) for name, x in read_labels(Path("l.csv")).items()}
    assert labels == {"a/1.jpg": (1, 15, 1), "2.jpg": (0, 45, 0)}


class ResidualBlock(nn.Module):
    """A residual block with the parameter names of AdaFace's checkpoints."""

    def __init__(self, in_channels, out_channels):
        super().__init__()
        first = [
            nn.Conv2d(in_channels, out_channels, 3, 1, 1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.PReLU(out_channels),
        ]
        second = [nn.Conv2d(out_channels, out_channels, 3, 2, 1, bias=False), nn.BatchNorm2d(out_channels)]
        self.res_layer = nn.Sequential(nn.BatchNorm2d(in_channels), *first, *second)
        projection = nn.Sequential(nn.Conv2d(in_channels, out_channels, 1, 2, bias=False), nn.BatchNorm2d(out_channels))
        self.shortcut_layer = nn.MaxPool2d(1, 2) if in_channels == out_channels else projection

    def forward(self, x):
        return self.res_layer(x) + self.shortcut_layer(x)


def test_adaface_safetensors_match_the_onnx_export(astronaut):
    torch.manual_seed(0)
    network = nn.Sequential()
    network.input_layer = nn.Sequential(nn.Conv2d(3, 4, 3, 1, 1, bias=False), nn.BatchNorm2d(4), nn.PReLU(4))
    network.body = nn.Sequential(ResidualBlock(4, 4), ResidualBlock(4, 6), ResidualBlock(6, 8), ResidualBlock(8, 9))
    network.output_layer = nn.Sequential(
        nn.BatchNorm2d(9), nn.Dropout(), nn.Flatten(), nn.Linear(9 * 49, 16), nn.BatchNorm1d(16, affine=False)
    )
    network(torch.randn(4, 3, 112, 112))
    save_file({f"model.net.{name}": values for name, values in network.state_dict().items()}, "ada.safetensors")
    export_onnx(network, torch.zeros(1, 3, 112, 112), ["embedding"], Path("ada.onnx"))
    first, second = (
        EvaluationRecognizer(name)(astronaut, ARCFACE_POINTS + 99) for name in ("adaface=ada.safetensors", "ada.onnx")
    )
    assert first == pytest.approx(second, abs=1e-4)


def test_ncnn_recognizer_receives_unnormalized_rgb():
    Path("mean.param").write_text("7767517\n2 2\nInput data 0 1 data\nPooling mean 1 1 data out 0=1 4=1\n")
    Path("mean.bin").write_bytes(b"")
    assert EvaluationRecognizer("arcface=mean.param")(
        np.full((112, 112, 3), [0, 30, 40], np.uint8), ARCFACE_POINTS
    ) == pytest.approx([0, 0.6, 0.8], abs=0.01)


@pytest.mark.parametrize("name", ["x.onnx", "x.pb", "x.param", "x.safetensors", "x.pth"])
def test_invalid_network_file_is_named_in_the_error(name):
    Path(name).write_bytes(b"not a network")
    with pytest.raises(ModelError, match=name):
        EvaluationRecognizer(f"facenet={name}")


def test_videos_are_measured_frame_by_frame(generator):
    for index in range(3):
        subject = SyntheticSubject(generator, index, index % 2, group=index)
        write_video(
            f"clips/{index}.mp4",
            [make_scene((subject.render_portrait(yaw), 240, 135, 250)) for yaw in range(-9, 10, 6)],
        )
    results = facenym.evaluate("clips", "out", Study(modes=["inplace"], others={"copy": ["clips"]}, realism=False))
    scores, copy = (results["methods"][name]["judges"][DEFAULT_RECOGNIZER] for name in ("inplace vmf", "copy"))
    assert (results["photos"], results["people"]) == (12, 3)
    assert (scores["retrieval"], copy["retrieval"], copy["negated_retrieval"]) == (0, 1, 0)
    assert 0 < scores["temporal_mean"] < 0.2
