"""Labels are carried over whole, and without names. The images need no face, so these tests take no model time."""

import json
import os
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from lxml import etree

from facenym import Options
from facenym.pipelines.datasets.labels.names import NameScrubber

RENAME = Options(rename=True, allow_no_face=True)


@pytest.fixture
def write_files(save_image):
    def write_files(files):
        for index, (name, content) in enumerate(files.items()):
            if content is None:
                save_image(f"in/{name}", np.full((24, 32, 3), 10 * index, np.uint8))
            else:
                Path("in", name).parent.mkdir(parents=True, exist_ok=True)
                Path("in", name).write_bytes(content.encode() if isinstance(content, str) else content)

    return write_files


def publish(nym, options=RENAME):
    """Return the output path of each published image by its path under `in`."""
    results = nym.anonymize("in", "out", options)
    return {result.file.relative_to("in").as_posix(): result.output for result in results if result.output}


def find_words(*words):
    files = [path for path in Path("out").rglob("*") if path.is_file()]
    content = b"\n".join(os.fsencode(x) + (b"" if x.suffix == ".jpg" else x.read_bytes()) for x in files).lower()
    return [word for word in words if word.lower().encode() in content]


def test_coco_keeps_every_field_and_split_and_no_name(nym, write_files):
    annotation = {
        "id": 7,
        "image_id": 1,
        "category_id": 2,
        "bbox": [1.25, 2, 3, 4],
        "keypoints": [1, 2, 2],
        "segmentation": {"size": [24, 32], "counts": "Xy_Zabc0"},
        "iscrowd": 1,
        "attributes": {"occluded": True, "gaze": [0.1, -0.2], "pose": "Left"},
    }
    personal = {"caption": "janeDoe greets Maria Lopez, and Jane waves", "annotator": "rsmith"}
    personal |= {"reviewer": {"first": "ingrid"}, "crop": "\nUklGR" + "A" * 60, "embedding": [0.4242]}
    document = {
        "info": {"year": 2026, "contributor": "Kim Okafor", "notes": "write to kim@example.org"},
        "licenses": [{"id": 1, "name": "Attribution License", "url": "https://example.org/by/2.0/"}],
        "images": [
            {"id": 1, "file_name": "Jane_Doe_0001.jpg", "flickr_url": "https://example.org/Jane%20Doe/81.jpg"}
            | {"GPSLatitude": 52.5163, "lng": 13.3777, "segmentation": "masks/Jane_Doe_0001.npy"},
            {"id": 2, "file_name": "broken.jpg"},
        ],
        "annotations": [annotation | personal, {"id": 8, "image_id": 2}],
        "categories": [
            {"id": 1, "name": "person", "supercategory": "person", "keypoints": ["nose"]},
            {"id": 2, "name": "Jane Doe"},
            {"id": 3, "name": "priya", "supercategory": "person"},
        ],
    }
    content = json.dumps(document)
    write_files(
        {
            "train2017/Jane_Doe_0001.jpg": None,
            "val2017/Jane_Doe_0001.jpg": None,
            "train2017/broken.jpg": b"",
            "annotations/instances_train2017.json": content.encode("utf-8-sig"),
            "annotations/instances_val2017.json": content.encode("utf-16"),
        }
    )
    outputs = publish(nym)
    for split in "train2017", "val2017":
        edited = json.loads(Path(f"out/annotations/instances_{split}.json").read_text())
        (image,), (edited_annotation,) = edited["images"], edited["annotations"]
        assert Path("out", split, image["file_name"]) == outputs[f"{split}/Jane_Doe_0001.jpg"]
        assert image["flickr_url"] == image["file_name"]
        assert edited_annotation.items() >= annotation.items()
        assert personal.keys() - edited_annotation.keys() == {"embedding"}
        assert (edited["licenses"], edited["categories"][0]) == (document["licenses"], document["categories"][0])
        assert edited_annotation["caption"].startswith(edited["categories"][1]["name"] + " greets n")
        assert edited["info"].keys() == document["info"].keys()
    assert find_words("Jane", "Doe", "Maria", "Lopez", "rsmith", "Okafor", "kim@", "priya") == []
    assert find_words("ingrid", "UklGR", "0.4242", "52.5163", "13.3777") == []


def test_yolo_labels_pair_with_renamed_images(nym, write_files):
    row = "1 0.500000 0.5 0.25 1e-1 0.1 0.2 2"
    write_files(
        {
            "images/train/Jane_Doe/001.jpg": None,
            "images/val/Bob_Ray/001.jpg": None,
            "images/val/Bob_Ray/empty.jpg": None,
            "labels/train/Jane_Doe/001.txt": f"{row}\r\n".encode("utf-8-sig"),
            "labels/val/Bob_Ray/001.txt": "0 .1 .1 .1 .1\n",
            "labels/val/Bob_Ray/empty.txt": "",
            "$RECYCLE.BIN/classes.txt": "deleted",
            "classes.txt": "face\njane_doe\n",
            "val.txt": "./images/val/Bob_Ray/001.jpg\nC:\\Users\\kim\\images\\val\\Bob_Ray\\empty.jpg\n",
            "data.yaml": "path: /home/kim/set\ntrain: images/train\nval: val.txt\nkpt_shape: [1, 3]\n"
            "names:  # by Kim Okafor\n  0: face\n  1: jane_doe\n",
            "notes.txt": "Jane Doe agreed",
        }
    )
    outputs = publish(nym)
    labels = {x: Path(str(path).replace("images", "labels")).with_suffix(".txt") for x, path in outputs.items()}
    assert [path.read_text() for path in labels.values()] == [f"{row}\n", "0 .1 .1 .1 .1\n", ""]
    jane = outputs["images/train/Jane_Doe/001.jpg"].parent.name
    expected = {"path": "", "train": "images/train", "val": "val.txt", "kpt_shape": [1, 3]}
    assert yaml.safe_load(Path("out/data.yaml").read_text()) == expected | {"names": {0: "face", 1: jane}}
    assert Path("out/classes.txt").read_text() == f"face\n{jane}\n"
    assert {Path("out", line) for line in Path("out/val.txt").read_text().split()} == {*[*outputs.values()][1:]}
    assert find_words("Jane", "Bob", "kim", "deleted") == []


def test_voc_keeps_elements_image_sets_and_masks(nym, write_files):
    annotation = """<?xml version="1.0" encoding="GBK"?>
        <annotation verified="yes"><folder>JPEGImages</folder><filename>张伟_1.jpg</filename>
        <path>D:\\kim\\JPEGImages\\张伟_1.jpg</path><!-- checked by Maria Lopez -->
        <owner><flickrid>rsmith</flickrid><name>okafor</name><first>ingrid</first></owner>
        <longitude>13.3777</longitude>
        <object><name>person</name><pose>Left</pose><difficult>1</difficult><bndbox><xmin>1.5</xmin></bndbox>
        <part><name>head</name></part><attributes><attribute><name>identity</name><value>wei</value></attribute>
        </attributes></object></annotation>"""
    write_files(
        {
            "JPEGImages/张伟_1.jpg": None,
            "Annotations/张伟_1.xml": annotation.encode("gbk"),
            "ImageSets/Main/person_val.txt": "张伟_1 -1\nmissing  1\n",
            "ImageSets/Main/Jane_Doe_val.txt": "张伟_1  1\n",
            "SegmentationClass/张伟_1.png": b"",
        }
    )
    mask = PIL.Image.frombytes("P", (2, 1), b"\x0f\xff")
    mask.putpalette(bytes(range(256)) * 3)
    mask.save("in/SegmentationClass/张伟_1.png")
    stem = publish(nym)["JPEGImages/张伟_1.jpg"].stem
    source, edited = (etree.parse(x).getroot() for x in ("in/Annotations/张伟_1.xml", f"out/Annotations/{stem}.xml"))
    source.remove(source.find("longitude"))
    changed = {
        new.tag: new.text for old, new in zip(source.iter("*"), edited.iter("*"), strict=True) if old.text != new.text
    }
    assert changed.keys() == {"filename", "path", "flickrid", "name", "first", "value"}
    assert (changed["path"], edited.findtext("object/name")) == (f"JPEGImages/{stem}.jpg", "person")
    assert edited.get("verified") == "yes"
    assert Path("out/ImageSets/Main/person_val.txt").read_text() == f"{stem} -1\n"
    assert PIL.Image.open(f"out/SegmentationClass/{stem}.png").tobytes() == mask.tobytes()
    assert find_words("张伟", "kim", "Lopez", "rsmith", "okafor", "wei<", "Jane", "ingrid", "13.3777") == []


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("set.json", '{"images": [{"file_name": "a/1.jpg"', "not a valid coco"),
        ("set.json", '{"images": [{"id": 1, "file_name": "1.jpg"}]}', "may be"),
        ("a/1.xml", "<annotation><name>Jane</annotation>", "not a valid voc"),
    ],
)
def test_a_malformed_or_ambiguous_label_fails_and_is_not_written(nym, write_files, name, content, message):
    write_files({"a/1.jpg": None, "b/1.jpg": None, name: content})
    *images, label = nym.anonymize("in", "out", RENAME)
    assert (label.file, message in label.error) == (Path("in", name), True)
    assert set(Path("out").rglob("*.*")) == {image.output for image in images}


def test_labels_keep_their_paths_without_rename_and_replace_no_other_file(nym, write_files):
    write_files({"a.jpg": None, "a.txt": "0 .5 .5 .1 .1\n", "b.jpg": None, "b.txt": "1 .5 .5 .1 .1\n"})
    Path("out").mkdir()
    Path("out/b.txt").write_text("mine")
    *_, failure = nym.anonymize("in", "out", Options(allow_no_face=True, resume=True))
    assert (Path("out/a.txt").read_text(), Path("out/b.txt").read_text()) == ("0 .5 .5 .1 .1\n", "mine")
    assert "already exists" in failure.error


@given(
    st.sampled_from(["", "_", " ", "-", ". ", "%20"]),
    st.sampled_from([str.lower, str.upper, str.title]),
    st.sampled_from([("José", "Núñez"), ("Jose", "Nunez"), ("Jose\u0301", "Nunez")]),
    st.sampled_from(["{}", "a {} b", "x/{}_01", "({})"]),
)
def test_a_known_name_is_replaced_in_any_spelling(separator, change_case, words, template):
    scrubber = NameScrubber({"José_Núñez": "n1"}, [], lambda _: "n2")
    assert scrubber.scrub_text(template.format(separator.join(map(change_case, words)))) == template.format("n1")
