from pathlib import Path

import cv2
import numpy as np
import pytest
import skimage.metrics

from facenym import Options, Study, detect, evaluate
from facenym.evaluation.attacks import deepfakes
from facenym.evaluation.attacks.black_boxes import Query, blur_with_leak
from facenym.evaluation.attacks.reconstruction_network import train_network
from facenym.evaluation.metrics import compute_ssim_map


@pytest.fixture
def dataset_directory(save_image, alice, bob, seed_secrets):
    for name, subject in [("alice", alice), ("bob", bob)]:
        for index in range(4):
            save_image(f"people/{name}/{index}.png", subject.render_portrait(yaw=5 * index - 8, smile=index / 4), 320)
    return "people"


def test_watermark_audit_traces_every_distortion(dataset_directory):
    tables = evaluate(dataset_directory, "out", Study(protocol="watermark", photos=2, releases=500))["tables"]
    assert 42 < tables["Faintness"]["facenym"]["PSNR"] < 50
    assert len(tables["Tables 12 and 13"]) == 26
    assert {row["traced"] for title in ("Tables 12 and 13", "Leaks") for row in tables[title].values()} == {1}
    assert tables["Removal"]["stretched by 15%"]["bits"] < 0.9
    assert "500 releases" in Path("out/report.html").read_text()


def test_accidents_audit_finds_no_false_trace(dataset_directory):
    rows = evaluate(dataset_directory, "out", Study(protocol="accidents", releases=3000))["tables"]["False traces"]
    assert [(row["faces"], row["1e-09"]) for row in rows.values()] == [(8, 0), (2, 0)]


def test_ownership_audit_accepts_only_the_owner(dataset_directory, run_cli):
    process = run_cli("evaluate", dataset_directory, "--protocol", "ownership", "--json")
    assert [row["accepted"] for row in process.rows[0]["tables"]["Verdicts"].values()] == [1, 0, 0, 0, 0]


def test_ssim_matches_scikit_image(astronaut):
    noisy = (astronaut + np.random.default_rng(0).normal(0, 6, astronaut.shape)).clip(0, 255).astype(np.uint8)
    settings = {"channel_axis": 2, "gaussian_weights": True, "use_sample_covariance": False}
    expected = skimage.metrics.structural_similarity(astronaut, noisy, **settings)
    assert compute_ssim_map(astronaut, noisy)[5:-5, 5:-5].mean() == pytest.approx(expected, abs=1e-4)


def test_reconstruction_inverts_a_leaking_blur_unless_adversarial_noise_is_added(alice, bob, analyze_face):
    views = [subject.render_portrait(yaw=yaw) for subject in (alice, bob) for yaw in (-10, 0, 10)]
    queries = [Query(view, analyze_face(view).points, "") for view in views]
    crops, sources = (
        np.array([blur_with_leak(query, 0) for query in queries]),
        np.array([query.crop_face() for query in queries]),
    )
    attacker = train_network(crops, sources, 100, lambda items, *_: items)
    defended = (crops + 12.0 * attacker.compute_adversarial_signs(crops, sources)).clip(0, 255).astype(np.uint8)
    anonymized_psnr, reconstructed_psnr, defended_psnr = (
        cv2.PSNR(images, sources) for images in (crops, attacker.reconstruct(crops), attacker.reconstruct(defended))
    )
    assert reconstructed_psnr > max(anonymized_psnr, defended_psnr) + 3


def test_reconstruction_transfer_and_deepfake_audits_of_fiva(dataset_directory):
    def run_protocol(protocol, **options):
        return evaluate(
            dataset_directory, protocol, Study(protocol=protocol, generators=["fiva"], photos=6, **options)
        )["tables"]

    attack = run_protocol("reconstruction", lessons=dataset_directory + "/bob", queries=2, steps=2)
    assert attack["True matches"]["fiva, as released"]["recogniser-2, another photo"] < 0.7
    psnrs = [attack["Defences of fiva"][f"parameter {strength}"]["PSNR"] for strength in (0.1, 1)]
    assert psnrs[0] > psnrs[1] + 3
    assert run_protocol("transfer")["Identity transfer"]["fiva"]["retrieval, recogniser-2"] == 1
    detection = run_protocol("deepfakes")["Detection"]["fiva: JPEG 95"]
    assert detection["faces"] == 6
    assert detection["looks drawn"] > 0.5


def test_deepfake_audit_draws_with_each_generator(dataset_directory, monkeypatch):
    generator_names, anonymize = [], deepfakes.anonymize_with_original

    def record_generator(*arguments):
        generator_names.append((output := anonymize(*arguments)).release.generator)
        return output

    monkeypatch.setattr(deepfakes, "anonymize_with_original", record_generator)
    evaluate(dataset_directory, "out", Study(protocol="deepfakes", generators=["mesh", "inpaint"], photos=2))
    assert generator_names == ["mesh", "inpaint"] * 2


@pytest.mark.parametrize("name", ["mesh", "fiva"])
def test_detect_distinguishes_a_real_face_from_its_replacement(nym, save_image, astronaut, run_cli, name):
    replaced = nym.anonymize_image(astronaut, Options(generator=name)).image
    real, synthetic = save_image("real.jpg", astronaut), save_image("drawn.jpg", replaced)
    process = run_cli("detect", real, synthetic, "--json")
    assert (process.returncode, [row["faces"][0]["verdict"] for row in process.rows]) == (0, ["no_sign", "looks_drawn"])


def test_detect_flags_most_inpainted_faces(nym, save_image, astronaut):
    images = [nym.anonymize_image(astronaut, Options(generator="inpaint")).image for _ in range(8)]
    results = detect([save_image(f"{index}.jpg", image) for index, image in enumerate(images)])
    assert sum(result.faces[0].verdict == "looks_drawn" for result in results) >= 5
