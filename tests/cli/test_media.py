"""Reading and writing images and videos."""

from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

from fxvae.cli.flags import SizeFlags
from fxvae.cli.io import media_in, media_out
from fxvae.errors import InputError

COLOURS = torch.tensor([[0.9, 0.1, 0.1], [0.1, 0.8, 0.2], [0.2, 0.2, 0.9]])


def read(path, area=None, frames=None, channels=3):
    return media_in.read(Path(path), SizeFlags(area, frames), channels)


def video(height=16, width=32):
    """[1, C, T, H, W], with one colour to a frame."""
    return COLOURS.T[None, :, :, None, None].expand(1, 3, 3, height, width)


def assert_near(actual, expected, levels):
    expected = torch.as_tensor(expected).expand_as(actual)
    torch.testing.assert_close(actual, expected, rtol=0, atol=levels / 255)


@pytest.mark.parametrize(
    ("mode", "value", "name", "expected"),
    [
        ("L", 51, "a.png", [0.2] * 3),
        ("1", 1, "a.png", [1.0] * 3),
        ("I;16", 13107, "a.png", [0.2] * 3),
        ("I;16B", 13107, "a.tif", [0.2] * 3),
        ("F", 0.2, "a.tif", [0.2] * 3),
        ("P", (255, 51, 0), "a.gif", [1.0, 0.2, 0.0]),
        ("RGBA", (255, 0, 0, 51), "a.png", [1.0, 0.8, 0.8]),
        ("LA", (0, 0), "a.png", [1.0] * 3),
        ("CMYK", (0, 255, 255, 0), "a.jpg", [1.0, 0.0, 0.0]),
    ],
)
def test_every_image_mode_is_read_as_a_viewer_shows_it(mode, value, name, expected):
    Image.new(mode, (7, 5), value).save(name)
    frames = read(Path(name).rename("misnamed.mp4")).frames
    assert frames.shape == (1, 3, 5, 7)
    assert_near(frames[0, :, 2, 3], expected, 1)


@pytest.mark.parametrize("mode", ["I", "F"])
def test_a_deep_tiff_of_unknown_range_is_refused(mode):
    picture = Image.new(mode, (7, 5))
    picture.putpixel((0, 0), 255)
    picture.save("a.tif")
    with pytest.raises(InputError, match=r"a\.tif.*run from 0 to 255"):
        read("a.tif")


def test_alpha_is_kept_for_a_model_that_takes_it():
    Image.new("RGBA", (7, 5), (255, 0, 0, 51)).save("a.png")
    assert_near(read("a.png", channels=4).frames[0, :, 0, 0], [1.0, 0.0, 0.0, 0.2], 0.01)


def test_phone_photo_is_upright_and_one_frame():
    photo = Image.new("RGB", (32, 16))
    photo.paste("white", (0, 0, 16, 16))
    exif = Image.Exif()
    exif[0x0112] = 6  # Shown turned clockwise, so the left half is on top.
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    photo.save("a.jpg", "MPO", exif=exif, icc_profile=profile, save_all=True, append_images=[photo])
    frames = read("a.jpg").frames
    assert frames.shape == (1, 3, 32, 16)
    assert_near(frames[..., :15, :], 1.0, 3)


@pytest.mark.parametrize(
    ("matrix", "levels", "yuv"),
    [(1, 1, (63, 102, 240)), (1, 2, (54, 99, 255)), (5, 2, (76, 85, 255)), (2, 0, (81, 90, 240))],
    ids=["BT.709", "BT.709 at full range", "BT.601 at full range", "untagged"],
)
def test_red_is_read_by_the_videos_own_matrix_and_range(matrix, levels, yuv):
    planes = np.array(yuv, np.uint8)[:, None, None].repeat(16, 1).repeat(16, 2)
    with av.open("a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 30, width=16, height=16, pix_fmt="yuv444p")
        frame = av.VideoFrame.from_ndarray(planes, "yuv444p")
        for tagged in (stream.codec_context, frame):
            tagged.colorspace, tagged.color_range = matrix, levels
        container.mux(stream.encode(frame) + stream.encode())
    assert_near(read("a.mkv").frames[0, :, 8, 8], torch.tensor([1.0, 0.0, 0.0]), 3)


@pytest.mark.skipif(not hasattr(av.VideoStream, "set_display_rotation"), reason="an older PyAV")
def test_phone_clip_is_upright():
    sideways = np.zeros((16, 32, 3), np.uint8)
    sideways[:, :16] = 255
    with av.open("a.mov", "w") as container:
        stream = container.add_stream("libx264", 30, width=32, height=16)
        stream.set_display_rotation(-90)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(sideways)) + stream.encode())
    frames = read("a.mov").frames
    assert frames.shape == (1, 3, 32, 16)
    assert_near(frames[..., :15, :], 1.0, 5)


@pytest.mark.parametrize(
    ("name", "size"),
    [("a.mp4", (16, 32)), ("a.MP4", (15, 33)), ("a.webm", (16, 32)), ("a.gif", (15, 33))],
)
def test_videos_keep_colours_size_and_rate(name, size):
    media_out.write(Path(name), video(*size), fps=10)
    clip = read(name)
    assert_near(clip.frames, video(*size)[0].transpose(0, 1), 4)
    assert clip.fps == 10


def test_size_resizes_and_frames_takes_the_first():
    media_out.write(Path("a.mp4"), video(), fps=10)
    assert_near(read("a.mp4", (12, 8), 2).frames, video(8, 12)[0, :, :2].transpose(0, 1), 4)
    with pytest.raises(InputError, match="only 3 of the 5 frames"):
        read("a.mp4", frames=5)


def test_what_one_file_cannot_hold_is_numbered():
    media_out.write(Path("a.png"), video(), fps=10)
    for index, colour in enumerate(COLOURS):
        assert_near(read(f"a-000{index}.png").frames[0, :, 0, 0], colour, 0.51)
    media_out.write(Path("b.mp4"), torch.cat([video()] * 2), fps=10)
    assert sorted(path.name for path in Path().glob("b*")) == ["b-0000.mp4", "b-0001.mp4"]


def test_failed_write_keeps_the_old_file(monkeypatch):
    def fill_the_disk(image, path):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    Path("a.png").write_bytes(b"old")
    monkeypatch.setattr(Image.Image, "save", fill_the_disk)
    with pytest.raises(InputError, match="No space left"):
        media_out.write(Path("a.png"), video()[:, :, 0], fps=10)
    assert [path.read_bytes() for path in Path().iterdir()] == [b"old"]


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.mp4", "a.mkv"])
def test_truncated_pictures_are_refused(name):
    frames = 1 if name in ("a.png", "a.jpg") else 12
    media_out.write(path := Path(name), torch.rand(1, 3, frames, 32, 32), fps=10)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match=f"Cannot read {name}"):
        read(name)


def test_what_a_camera_appends_to_an_mp4_is_no_truncation():
    media_out.write(path := Path("a.mp4"), torch.rand(1, 3, 4, 32, 32), fps=10)
    path.write_bytes(path.read_bytes() + b"a maker's own trailer")
    assert len(read("a.mp4").frames) == 4


def test_truncated_streamable_mp4():
    with av.open("a.mp4", "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", 30, width=32, height=32)
        for noise in np.random.default_rng(0).integers(0, 255, (9, 32, 32, 3), np.uint8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(noise)))
        container.mux(stream.encode())
    with av.open("a.mp4") as container:
        cut = list(container.demux())[5].pos
    Path("a.mp4").write_bytes(Path("a.mp4").read_bytes()[:cut])
    with pytest.raises(InputError, match="truncated"):
        read("a.mp4")
