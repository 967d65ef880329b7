import hashlib
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from facenym import Facenym, Options, UsageError, measure_retention
from facenym.landmarks import get_five_points

PUBLISH = {"rename": True, "people": "names", "manifest": "out/manifest.jsonl", "seed": 0}


@pytest.fixture(scope="module")
def portraits(alice, bob):
    views = [subject.render_portrait(yaw=yaw) for subject in (alice, bob) for yaw in (-7, 6)]
    return [np.array(PIL.Image.fromarray(view).resize((160, 160))) for view in views]


def read_tree(directory):
    return {path.relative_to(directory): path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def read_manifest(path="out/manifest.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_a_published_tree_has_no_name_and_forget_erases_its_mapping(nym, save_image, portraits, analyze_face):
    save_image("in/train/Jane_Doe/Jane_Doe_1.png", portraits[0])
    save_image("in/val/Bob_Ray/1.png", portraits[2])
    save_image("in/val/Bob_Ray/wall.png", np.zeros((40, 40, 3), np.uint8))
    jane, bob, _ = nym.anonymize("in", "out", Options(**PUBLISH, resume=True))
    assert (jane.output.parts[1], bob.output.parts[1]) == ("train", "val")
    tree = read_tree("out")
    assert not [x for x in (b"Jane", b"Bob_", b"wall") if x in repr([*tree]).encode() + b"".join(tree.values())]
    rows = {row["pseudonym"]: row for row in read_manifest()}
    assert sorted(row["action"] for row in rows.values()) == ["replaced", "replaced", "withheld"]
    row = rows[jane.output.stem]
    assert (row["person"], Path("out", row["file"])) == (jane.output.parent.name, jane.output)
    assert row["sha256"] == hashlib.sha256(jane.output.read_bytes()).hexdigest()
    mesh = analyze_face(np.array(PIL.Image.open(jane.output))).mesh
    assert np.abs(get_five_points(mesh) - row["landmarks"]).max() < 4

    Path("out/manifest.jsonl").unlink()
    assert nym.anonymize("in", "out", Options(**PUBLISH, resume=True))[0].earlier
    assert read_tree("out") == tree

    nym.rotate_key()
    save_image("later/Jane_Doe/2.png", portraits[1])
    (later,) = nym.anonymize("later", "out2", Options(rename=True, people="names", seed=5))
    assert (later.output.parent.name, later.faces[0].identity) == (row["person"], row["identity"])
    assert [x.original for x in nym.pseudonyms([row["pseudonym"]])] == ["train/Jane_Doe/Jane_Doe_1"]
    nym.forget("Bob_Ray")
    expected = ["Jane_Doe", "Jane_Doe/2", "train/Jane_Doe/Jane_Doe_1"]
    assert sorted(x.original for x in nym.pseudonyms()) == expected


def test_a_seed_gives_the_same_bytes_in_any_order_and_vault(nym, save_image, portraits):
    files = [save_image(f"in/{index}.png", portraits[index]) for index in (0, 1)]
    files.append(save_image("in/pair.png", np.hstack([portraits[0], portraits[2]])))
    results = nym.anonymize(files, "first", Options(seed=0))
    assert len({face.identity for result in results for face in result.faces}) == 2
    with Facenym("other") as other:
        other.anonymize(files[::-1], "reversed", Options(seed=0))
        assert other.trace("first/0.png")[0].faces[0].release == results[0].faces[0].release
    nym.anonymize(files, "again", Options(seed=0))
    assert read_tree("first") == read_tree("reversed") == read_tree("again")
    (reseeded,) = nym.anonymize(files[0], "reseeded", Options(seed=1))
    assert reseeded.faces[0].identity != results[0].faces[0].identity


def test_retention_counts_a_covered_face_as_lost(nym, save_image, portraits):
    save_image("in/a.png", portraits[0])
    save_image("in/b.png", portraits[2])
    results = nym.anonymize("in", "out")
    PIL.Image.new("RGB", (160, 160)).save("out/b.png")
    report = measure_retention(results)
    assert (report.input_faces, report.retained_faces, report.retention) == (2, 1, 0.5)
    assert 0 < report.median_landmark_error < 0.06


def test_unsafe_destinations_are_refused_before_any_output(nym, save_image):
    shutil.copy(save_image("in/Jane_Doe.png", np.zeros((40, 40, 3), np.uint8)), "old.jsonl")
    for output, settings, message in [
        (None, {"rename": True}, "output directory"),
        ("out/Jane.png", {"rename": True}, "output directory"),
        ("out", {"rename": True, "report": "out/review.html"}, "real names"),
        ("out", {"manifest": "old.jsonl"}, "already exists"),
    ]:
        with pytest.raises(UsageError, match=message):
            nym.anonymize("in/Jane_Doe.png", output, Options(**settings, allow_no_face=True))
    assert not Path("out").exists()
    nym.anonymize("in", "out", Options(manifest="new.jsonl", allow_no_face=True))
    assert [(row["action"], row["file"]) for row in read_manifest("new.jsonl")] == [("none", None)]


def test_copies_of_a_batch_anonymizer_share_one_run(nym, portraits):
    images = np.stack([portraits[0], np.full_like(portraits[0], 90)])
    with nym.batch() as anonymize_batch:
        result = anonymize_batch(images.transpose(0, 3, 1, 2))
        copied = pickle.loads(pickle.dumps(anonymize_batch))([PIL.Image.fromarray(portraits[1])])
        with pytest.raises(UsageError, match=r"images\[0\] is float64"):
            anonymize_batch(images / 255)
    assert result.images.shape == (2, 3, 160, 160)
    assert (result.errors[0], "no face" in result.errors[1], result.images[1].any()) == (None, True, False)
    assert nym.trace_image(np.array(copied.images[0]))[0].identity == result.faces[0][0].identity
    with nym.vault.storage.database.begin_read() as connection:
        assert connection.exec_driver_sql("SELECT face FROM passers").all() == []


def test_seeded_arrays_do_not_depend_on_their_batch(nym, portraits):
    with nym.batch(Options(seed=3)) as first, nym.batch(Options(seed=3)) as second:
        assert np.array_equal(first(portraits[:2]).images[1], second(portraits[1:2]).images[0])
