"""The frames of an image file, through Pillow, upright and in sRGB as a viewer shows them."""

from __future__ import annotations

import io
import warnings

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, TiffImageFile
from torch import Tensor

from fxvae.errors import InputError

# Other formats use further frames for previews, depth maps, pages or layers.
_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")
#: Resizing leaves floats a little outside of their range.
_OVERSHOOT = 0.25


def shown_frames(image: Image.Image) -> range:
    """Return the indices of the frames that a viewer shows."""
    if image.format not in _ANIMATED:
        return range(1)
    # An animated PNG may begin with a picture for viewers that cannot animate.
    return range(1 if image.info.get("default_image") else 0, getattr(image, "n_frames", 1))


def rgba(image: Image.Image) -> Tensor:
    """Return the current frame as [4, H, W] in [0, 1]."""
    upright = ImageOps.exif_transpose(image)
    profile = upright.info.get("icc_profile")
    if upright.mode.startswith(("I", "F")):  # Deep grey, which `convert` would clip at 255.
        values = np.array(upright, dtype=np.float32)
        grey = (values / _white(image)).clip(0, 1)
        pixels = np.stack([grey, grey, grey, values != upright.info.get("transparency")], -1)
        if profile:
            upright = Image.fromarray((grey * 65535).round().astype(np.uint16))
    else:
        pixels = np.array(upright.convert("RGBA"), dtype=np.float32) / 255
    if profile and (colours := _in_srgb(upright, profile)):
        pixels[..., :3] = np.array(colours, dtype=np.float32) / 255
    return torch.from_numpy(pixels).permute(2, 0, 1)


def _white(image: Image.Image) -> float:
    """Return the value that stands for white, if the image is deep grey."""
    if image.mode == "F":
        low, high = np.min(values := np.array(image)), np.max(values)
        if not -_OVERSHOOT <= low <= high <= 1 + _OVERSHOOT:
            raise InputError(
                f"its values run from {low:g} to {high:g}, where floats must run from 0 to 1"
            )
        return 1
    if not isinstance(image, TiffImageFile):
        return 65535
    if image.mode == "I":
        low, high = image.getextrema()
        raise InputError(
            f"its signed or 32-bit values run from {low} to {high}, and it does not say which is "
            "white; save it in 8 or 16 unsigned bits"
        )
    bits: int = image.tag_v2.get(BITSPERSAMPLE, [1])[0]
    return (1 << bits) - 1


def _in_srgb(image: Image.Image, profile: bytes) -> Image.Image | None:
    """Return the colours without their alpha, or None if the profile is of no use."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        # LittleCMS takes no palette, and only as many channels as the profile describes.
        if image.mode in ("1", "L", "LA") and source.profile.xcolor_space == "GRAY":
            image = image.convert("L")
        elif image.mode not in ("CMYK", "LAB", "I;16"):
            image = image.convert("RGBA").convert("RGB")
        target = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, source, target, outputMode="RGB")
    except (OSError, ImageCms.PyCMSError) as error:
        warnings.warn(f"Taking the colours as sRGB, as the profile is bad: {error}", stacklevel=1)
        return None
