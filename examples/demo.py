"""Encodes a photograph with Stable Diffusion's VAE, and decodes it on two ranks: `make demo`.

The photograph is NASA's portrait of the astronaut Eileen Collins. It is in the public domain, and
comes with scikit-image.
"""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from PIL import Image

from fxvae import InputError
from fxvae.cli.console import plain_warnings
from fxvae.cli.models.loading import locate

TRAINED = "stabilityai/sd-vae-ft-mse"
#: The preset with the same architecture.
UNTRAINED = "sd"
PHOTOGRAPH, RESULT = "demo-original.png", "demo.png"
CREDIT = "Eileen Collins, photographed by NASA. Public domain, from scikit-image."


def choose_model() -> str:
    """The trained model if all of it can be downloaded, and else the one with random weights."""
    print(f"Fetching {TRAINED} (335 MB, once) ...", flush=True)
    try:
        with plain_warnings():
            locate(TRAINED).load(torch.float32, torch.device("cpu"))
    except InputError as error:
        print(f"{error}\nIt cannot be downloaded, so the demo uses random weights.", flush=True)
        return UNTRAINED
    return TRAINED


def fxvae(*args: str) -> None:
    """Show a command, and run it."""
    print(f"\n$ fxvae {shlex.join(args)}", flush=True)
    if status := subprocess.call([sys.executable, "-m", "fxvae", *args]):
        sys.exit(status)


def main() -> None:
    from skimage import data

    model = choose_model()
    Image.fromarray(data.astronaut()).save(PHOTOGRAPH)
    with tempfile.TemporaryDirectory() as folder:
        latents = str(Path(folder, "latents.safetensors"))
        # Compiling would take longer than the one call that it speeds up.
        fxvae("encode", PHOTOGRAPH, "--model", model, "--compiler", "eager", "-o", latents)
        fxvae("decode", latents, "--model", model, "--ranks", "2", "--check", "-o", RESULT)
    print(f"\n{PHOTOGRAPH}: {CREDIT}")
    if model == TRAINED:
        print(f"{RESULT}: the same photograph, decoded from its latents on two ranks.")
    else:
        print(f"{RESULT}: noise, as the weights are random. The check above holds all the same.")


if __name__ == "__main__":
    main()
