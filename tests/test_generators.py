"""Every generator end to end: issuing, watermark, video and verification. Diffusion has tiny random weights."""

from functools import partial

import numpy as np
import pytest
from synthetic_videos import make_scene, read_frames, write_video

from facenym import Facenym, Options, UsageError
from facenym.evaluation.releases import anonymize_with_original
from facenym.generators.registry import GENERATORS


@pytest.mark.parametrize("name", GENERATORS)
def test_releases_are_consistent_and_traceable(name, nym, alice, analyze_face, save_image, request):
    is_trained = GENERATORS[name].extra != "diffusion"
    if not is_trained:
        request.getfixturevalue("tiny_diffusion")
    photo, other = (make_scene((alice.render_portrait(yaw=yaw), 200, 135, 240)) for yaw in (-8, 12))
    nym.enroll("alice", save_image("alice.png", photo), "token")
    marker = partial(anonymize_with_original, nym.run(Options(generator=name)))
    first, second = marker(photo, "alice"), marker(other, "alice")
    with Facenym() as reopened:
        repeated = partial(anonymize_with_original, reopened.run(Options(generator=name)))(photo, "alice")
    assert first.release.identity == second.release.identity == repeated.release.identity
    assert np.abs(first.unmarked_image.astype(int) - repeated.unmarked_image).mean() < 0.05
    assert (first.image[:, 380:] == photo[:, 380:]).all()
    assert (
        nym.analyzer.steering_recognizer.embed(first.image, analyze_face(photo).points) @ analyze_face(photo).embedding
        < 0.3
    )
    assert nym.matcher.find_match(nym.matcher.decode_face(first.image, first.mesh)).release.id == first.release.id

    frames = [make_scene((alice.render_portrait(), 200 + k, 135, 240)) for k in range(12)]
    (result,) = nym.anonymize(write_video("in.mp4", frames), "out.mp4", Options(generator=name))
    assert ({face.identity for face in result.faces}, len(read_frames("out.mp4"))) == ({first.release.identity}, 12)
    if "portrait" not in GENERATORS[name].modes:
        with pytest.raises(UsageError, match="inplace only"):
            Options(generator=name, mode="portrait")
    else:
        portrait = partial(anonymize_with_original, nym.run(Options(generator=name, mode="portrait")))(photo, "alice")
        assert (
            nym.matcher.find_match(nym.matcher.decode_face(portrait.image, portrait.mesh)).release.id
            == portrait.release.id
        )
    if is_trained:
        assert analyze_face(first.image).embedding @ analyze_face(second.image).embedding > 0.6
        assert nym.trace("out.mp4")[0].faces[0].release == result.faces[0].release
        assert nym.verify(save_image("shown.png", second.image), token="token", live="alice.png").verdict == "genuine"


@pytest.mark.parametrize("margin", [0.2, 0.6])
def test_margin_sets_the_cosine_of_the_fiva_vector(nym, alice, analyze_face, margin):
    (face,) = nym.run(Options(generator="fiva", margin=margin)).anonymize(alice.render_portrait(), "alice").faces
    vector = nym.vault.get_appearance(face.identity).vectors["recogniser-1"]
    assert vector @ analyze_face(alice.render_portrait()).embedding == pytest.approx(-margin, abs=0.03)
