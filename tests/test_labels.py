import json
from pathlib import Path

import av
import c2pa
import numpy as np
import PIL.Image
import pytest
from synthetic_videos import make_scene, read_frames, write_video

from facenym import Options, UsageError
from facenym.media.credentials import create_self_signed_certificate

COMPOSITE_SOURCE_TYPE = b"digitalsourcetype/compositeWithTrainedAlgorithmicMedia"


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif", "tif", "gif"])
def test_an_image_is_labeled_as_synthetic(nym, save_image, alice, suffix):
    (result,) = nym.anonymize(save_image("a.png", alice.render_portrait(), 200), f"out.{suffix}")
    with PIL.Image.open(result.output) as image:
        image.load()
        assert COMPOSITE_SOURCE_TYPE in (result.output.read_bytes() if suffix == "gif" else image.info["xmp"])


def test_the_source_type_matches_the_mode(nym, save_image, alice):
    nym.anonymize(save_image("a.png", alice.render_portrait()), "portrait.jpg", Options(mode="portrait"))
    nym.anonymize(save_image("wall.png", np.zeros((90, 90, 3), np.uint8)), "wall.jpg", Options(allow_no_face=True))
    assert b"digitalsourcetype/trainedAlgorithmicMedia" in Path("portrait.jpg").read_bytes()
    assert b"digitalsourcetype" not in Path("wall.jpg").read_bytes()


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "gif"])
def test_a_video_is_labeled_as_synthetic(nym, alice, suffix):
    (result,) = nym.anonymize(
        write_video("a.mp4", [make_scene((alice.render_portrait(), 240, 135, 200))] * 12), f"out.{suffix}"
    )
    assert len(read_frames(result.output)) == 12
    assert (b"DigitalSourceType" in result.output.read_bytes()) == (suffix in ("mp4", "gif"))
    with av.open(result.output) as video:
        assert suffix == "gif" or COMPOSITE_SOURCE_TYPE.decode() in "".join(video.metadata.values())


def test_credentials_are_valid_and_contain_no_thumbnail(nym, save_image, alice):
    Path("signer.pem").write_bytes(create_self_signed_certificate("The Gazette"))
    image, options = make_scene((alice.render_portrait(), 240, 135, 200)), Options(c2pa="signer.pem")
    for result in nym.anonymize(
        [save_image("a.jpg", image), save_image("b.png", image), write_video("c.mp4", [image] * 12)], "out", options
    ):
        store = json.loads(c2pa.Reader(result.output).json())
        (manifest,) = store["manifests"].values()
        assert (store["validation_state"], manifest["signature_info"]["issuer"]) == ("Valid", "The Gazette")
        assert COMPOSITE_SOURCE_TYPE.decode() in json.dumps(manifest)
        assert "thumbnail" not in json.dumps(store) and not manifest.get("ingredients")
        assert nym.trace(result.output)[0].faces[0].release == result.faces[0].release
    assert "C2PA cannot" in nym.anonymize("a.jpg", "out.bmp", options)[0].error
    assert not [*Path().glob("*.bmp"), *Path().glob(".facenym*")]
    with pytest.raises(UsageError, match="private key"):
        nym.run(Options(c2pa="a.jpg"))
