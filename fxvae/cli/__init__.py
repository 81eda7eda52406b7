"""The ``fxvae`` command.

``commands`` has one module for each subcommand, and ``flags`` the flags that they share. ``io``
reads and writes files, ``launch`` starts or joins the ranks, and ``contest`` measures several ways
to run a model. Commands import torch and diffusers only once they run, so that help and typing
mistakes are answered at once. Nothing else in fxvae imports this folder.
"""

from __future__ import annotations

import sys
from typing import Any, NoReturn

import click

from fxvae.cli import console
from fxvae.cli.commands.bench import bench
from fxvae.cli.commands.check import check
from fxvae.cli.commands.decode import decode
from fxvae.cli.commands.diff import diff
from fxvae.cli.commands.encode import encode
from fxvae.cli.commands.export import export
from fxvae.cli.commands.plan import plan

__all__ = ["main"]


class _Commands(click.Group):
    """A group of commands in which every failure is one line."""

    def main(self, *args: Any, **kwargs: Any) -> NoReturn:
        kwargs["standalone_mode"] = False
        try:
            with console.plain_warnings():
                status: int | None = super().main(*args, **kwargs)
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            status = error.exit_code
        except click.ClickException as error:
            console.error(error.format_message())
            status = error.exit_code
        except click.Abort:
            console.error("Interrupted.")
            status = 130
        except Exception as error:
            console.error(console.describe(error))
            status = 1
        sys.exit(status)


@click.group(
    "fxvae",
    cls=_Commands,
    commands=[bench, check, decode, diff, encode, export, plan],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="fxvae")
def main() -> None:
    """Split a diffusion VAE across devices, exactly."""
