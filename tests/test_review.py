import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from synthetic_videos import make_scene, write_video

from facenym import Options, UsageError
from facenym.media.boxes import read_boxes
from facenym.media.images import read_image


def test_the_report_lists_people_and_covers_and_seeks_to_them(nym, alice, bob, save_image):
    nym.enroll("<i>Al</i>", save_image("alice.jpg", alice.render_portrait(8)))
    name = '=a "b", <c> #1.webm'
    write_video(
        name,
        [make_scene((alice.render_portrait(), 120, 135, 220), (bob.render_portrait(), 300, 60, 44))] * 15,
        5,
        codec="libvpx-vp9",
    )
    nym.anonymize(name, "out", Options(report="review.html", start=0.4, generator="mesh"))
    with sync_playwright() as driver, driver.chromium.launch(executable_path=shutil.which("chromium")) as browser:
        page = browser.new_page()
        page.goto(Path("review.html").absolute().as_uri())
        assert page.locator(".row b").all_inner_texts() == ["<i>Al</i>", "Only covered"]
        assert page.locator(".cards button").inner_text().split("\n") == ["too small", "0:00.40\u20130:03.00"]
        assert page.evaluate("document.querySelector('.row img').naturalWidth") == 112
        page.wait_for_function("document.querySelector('video').videoWidth == 480")
        page.click(".cards button")
        assert page.evaluate("document.querySelector('video').currentTime") == pytest.approx(0.001)


def test_boxes_cover_photos_too_and_must_name_an_input(nym, astronaut, save_image):
    Path("boxes.csv").write_text("file,left,top,right,bottom\na.png,300,300,400,900\n")
    (result,) = nym.anonymize(save_image("a.png", astronaut), None, Options(boxes="boxes.csv", report="page.html"))
    pixels = read_image(result.output).pixels
    assert np.ptp(pixels[300:, 300:400], axis=(0, 1)).max() == 0
    assert (pixels[300:, 400:] == astronaut[300:, 400:]).all()
    assert "Stranger 1" in Path("page.html").read_text()
    with pytest.raises(UsageError, match="not among the inputs"):
        nym.anonymize(save_image("b.png", astronaut), None, Options(boxes="boxes.csv"))
    with pytest.raises(UsageError, match="already exists"):
        nym.anonymize("b.png", None, Options(report="page.html"))


def test_a_file_with_an_oversized_cell_is_refused():
    Path("boxes.csv").write_text("x" * 200_000)
    with pytest.raises(UsageError, match="not a table"):
        read_boxes(Path("boxes.csv"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_boxes_are_read_from_a_german_locale_csv(encoding):
    text = "sep=;\r\nfile;left;top;right;bottom;note\r\nGrüße.jpg;1,5;2,5;30,5;40,5;a, b, c, d, e, f, g, h\r\n"
    Path("boxes.csv").write_bytes(text.encode(encoding))
    assert [(box.file, box.xyxy.tolist()) for box in read_boxes(Path("boxes.csv"))] == [
        ("Grüße.jpg", [1.5, 2.5, 30.5, 40.5])
    ]
