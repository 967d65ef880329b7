"""Running a command in this process, which saves the second that a new one spends on imports."""

from typer.testing import CliRunner

from facenym.cli.app import app


def invoke_cli(*arguments, **options):
    """Return the result of the command `arguments`. An error that `main` would print is raised."""
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False, **options)
