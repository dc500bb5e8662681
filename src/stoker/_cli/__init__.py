"""The `stoker` command."""

from stoker._cli.commands import app

__all__ = ["app", "main"]


def main() -> None:
    app(prog_name="stoker")
