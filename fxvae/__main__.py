"""``python -m fxvae``."""

from fxvae.cli import main

if __name__ == "__main__":
    main(prog_name="fxvae")
