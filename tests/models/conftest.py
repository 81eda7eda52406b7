from tests.cli.conftest import _in_scratch_folder, fxvae, refused, saved, shapes  # noqa: F401
