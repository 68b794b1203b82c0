"""The command line. Commands import PyTorch inside their bodies, so help and `status` answer at once."""

import io
import logging
import sys

import typer

from fastlife.cli import changing, demo, inspecting, learn, measuring, pictures, predict
from fastlife.cli.output import printable
from fastlife.errors import InputError

app = typer.Typer(
    help="Teach one model batch after batch of images without forgetting, and deploy a small student.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    demo.demo, learn.learn, inspecting.check, inspecting.status, inspecting.undo, inspecting.recover,
    changing.forget, changing.rename, changing.merge,
    measuring.eval_, predict.predict,
    pictures.sample, pictures.reconstruct, pictures.interpolate, pictures.traverse, pictures.translate,
    measuring.report, measuring.export, measuring.distance, measuring.bench,
):  # fmt: skip
    app.command(command.__name__.rstrip("_"))(command)


def _version(wanted: bool) -> None:
    if wanted:
        from fastlife import __version__

        print(f"fastlife {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_version, help="Show the version and exit."),
) -> None:
    log = logging.getLogger("fastlife")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may lie outside the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="fastlife")
    except InputError as error:
        sys.exit(f"error: {printable(error)}")
    except OSError as error:
        sys.exit(f"error: {printable(': '.join(map(str, filter(None, [error.filename, error.strerror or error]))))}")
