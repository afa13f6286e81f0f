"""The `medseg` command. Commands import torch only when they run, so that `--help` and `list` start quickly."""

import sys
from collections.abc import Sequence

import click

from bundles import __version__
from bundles.cli.commands import inference, management, study, training
from bundles.cli.parsing import CONTEXT_SETTINGS
from bundles.utils.errors import create_unknown_name_error, find_cause
from bundles.utils.process import configure_process, run_with_fast_exit

USER_ERROR_STATUS = 1
INTERRUPTED_STATUS = 130

medseg = click.Group(
    "medseg",
    commands=[*inference.COMMANDS, *training.COMMANDS, *study.COMMANDS, *management.COMMANDS],
    context_settings=CONTEXT_SETTINGS,
    help="Segment medical images with MONAI bundles, and train and evaluate their models.",
    epilog="`medseg COMMAND --help` describes a command.",
)
click.version_option(__version__, message="%(prog)s %(version)s")(medseg)


def run_program() -> int:
    """Configure the process and run `main`. This is the entry point of the console script."""
    configure_process()
    # An overlay can import user-defined classes, whose finalizers need the normal interpreter teardown.
    has_overlay = any(argument.startswith("--overlay") for argument in sys.argv)
    return main() if has_overlay else run_with_fast_exit(main)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, without changing process-wide settings.

    Args:
        argv: the arguments after the program name. The default is `sys.argv[1:]`.

    Returns:
        The exit status: 0 on success, 1 after a user error, which is printed to stderr, and 130 after Ctrl-C.
    """
    arguments = list(sys.argv[1:] if argv is None else argv)
    # `Group.main` is not used, because it reports any `EOFError`, such as a truncated file's, as an interruption.
    try:
        with medseg.make_context("medseg", arguments or ["--help"]) as context:
            medseg.invoke(context)
    except click.exceptions.Exit as exit_request:
        return exit_request.exit_code
    except KeyboardInterrupt:
        return INTERRUPTED_STATUS
    except click.UsageError as error:
        print(f"error: {_format_usage_error(error)}", file=sys.stderr)
        return USER_ERROR_STATUS
    except Exception as error:
        cause = find_cause(error)
        if cause is None:
            raise
        print(f"error: {cause}", file=sys.stderr)
        return USER_ERROR_STATUS
    return 0


def _format_usage_error(error: click.UsageError) -> str:
    """Return the message of `error` on one line, with at most one suggestion."""
    if isinstance(error, click.NoSuchOption) and error.possibilities:
        return str(create_unknown_name_error("option", error.option_name, error.possibilities))
    if isinstance(error, click.exceptions.NoSuchCommand):
        return str(create_unknown_name_error("command", error.command_name, medseg.commands))
    command_path = error.ctx.command_path if error.ctx else "medseg"
    return f"{error.format_message()} See `{command_path} --help`."
