"""The order in which the faces of one image are assigned identities."""

import pytest
from synthetic_videos import make_scene

from facenym import Options


@pytest.mark.parametrize(("as_name", "expected"), [(None, [None, "alice"]), ("alice", ["alice", None])])
def test_the_best_match_gets_the_identity_unless_the_main_face_is_named(nym, alice, save_image, as_name, expected):
    enrolled, turned = alice.render_portrait(), alice.render_portrait(20, smile=0.5)
    nym.enroll("alice", save_image("alice.png", enrolled))
    assert nym.anonymize_image(turned).faces[0].person == "alice"
    image = make_scene((turned, 200, 200, 380), (enrolled, 540, 200, 260), size_wh=(700, 400))
    assert [face.person for face in nym.anonymize_image(image, Options(as_name=as_name)).faces] == expected
