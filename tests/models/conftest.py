from tests.cli.conftest import _in_scratch_folder, saved, shapes  # noqa: F401
