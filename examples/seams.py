"""Draws the README's picture: the seams of `enable_tiling()`, beside fxvae's result. `make seams`.

The photograph is SpaceX's, of the Falcon 9 that launched DSCOVR. It is in the public domain, and
comes with scikit-image.
"""

import sys

import torch
from diffusers import AutoencoderKL
from PIL import Image, ImageDraw, ImageFont
from skimage import data

import fxvae

MODEL = "stabilityai/sd-vae-ft-mse"
#: The model's own tiles are 256 pixels a side and overlap by 64, so this takes two by two.
SIDE = 384
#: What the activations of one such tile take.
MEMORY_LIMIT = "192MiB"
#: Errors are drawn this many times their size, around grey.
GAIN = 5
CAPTION_HEIGHT = 40


def panel(pixels: torch.Tensor, caption: str) -> Image.Image:
    """Draw `[1, 3, H, W]` values from -1 to 1 under a caption."""
    levels = (pixels[0] * 127.5 + 127.5).round().clamp(0, 255).byte().permute(1, 2, 0)
    image = Image.new("RGB", (SIDE, CAPTION_HEIGHT + SIDE), "white")
    image.paste(Image.fromarray(levels.numpy()), (0, CAPTION_HEIGHT))
    centre, font = (SIDE / 2, CAPTION_HEIGHT / 2), ImageFont.load_default(24)
    ImageDraw.Draw(image).text(centre, caption, "black", font, anchor="mm")
    return image


@torch.no_grad()
def main(path: str) -> None:
    vae = AutoencoderKL.from_pretrained(MODEL)
    photograph = torch.tensor(data.rocket()[:SIDE, 128 : 128 + SIDE]).permute(2, 0, 1)[None]
    z = vae.encode(photograph / 127.5 - 1).latent_dist.mode()
    whole = vae.decode(z).sample
    with fxvae.parallelize(vae, memory_limit=MEMORY_LIMIT):
        banded = vae.decode(z).sample
    vae.enable_tiling()
    tiled = vae.decode(z).sample

    panels = []
    for name, pixels in {"enable_tiling()": tiled, "fxvae": banded}.items():
        error = pixels - whole
        print(f"{name}: the largest error is {127.5 * error.abs().max():.3g} levels of 255")
        panels += [panel(pixels, name), panel(GAIN * error, f"its error, times {GAIN}")]
    gap = 8
    sheet = Image.new("RGB", (len(panels) * (SIDE + gap) - gap, panels[0].height), "white")
    for place, each in enumerate(panels):
        sheet.paste(each, (place * (SIDE + gap), 0))
    sheet.save(path, quality=88)


if __name__ == "__main__":
    main(sys.argv[1])
