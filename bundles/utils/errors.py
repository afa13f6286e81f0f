"""Exceptions for invalid options and data, as opposed to bugs in this package."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

MAX_LISTED_ITEMS = 20
FLAG_VALUES = {"true": True, "1": True, "false": False, "0": False}


class UserError(ValueError):
    """An invalid option or input. The command line prints the message without a traceback."""


class InputError(UserError):
    """An unusable file or directory.

    Args:
        path: the file or directory, which is printed before `message`.
        message: what was found, what was expected, and what to do.
    """

    def __init__(self, path: Path | str, message: str) -> None:
        super().__init__(path, message)

    def __str__(self) -> str:
        path, message = self.args
        return f"{path}: {message}"


def find_cause(error: BaseException | None) -> Exception | None:
    """Return the first `UserError` or `OSError` in the cause chain of `error`, or None. MONAI wraps both."""
    while error is not None and not isinstance(error, UserError | OSError):
        error = error.__cause__
    return error


@contextmanager
def unwrap_config_errors() -> Iterator[None]:
    """Replace the `RuntimeError` in which MONAI wraps a config's exception by the result of `find_cause`, if any."""
    try:
        yield
    except RuntimeError as error:
        if cause := find_cause(error):
            raise cause from None
        raise


@contextmanager
def wrap_read_errors(path: Path, format_name: str) -> Iterator[None]:
    """Convert a decoder's exception to `InputError`. Decoders raise arbitrary exception types for a corrupt file.

    Args:
        path: the file that is being read.
        format_name: the expected format, to follow "cannot be read as".
    """
    try:
        yield
    except UserError, MemoryError, ImportError:
        raise
    except PermissionError as error:
        raise InputError(path, "cannot be read: permission is denied.") from error
    except Exception as error:
        detail = str(error).strip().rpartition("\n")[2] or type(error).__name__
        raise InputError(
            path, f"cannot be read as {format_name}. It may be truncated or damaged ({detail})."
        ) from error


def create_aggregate_error(heading: str, errors: Sequence[object]) -> UserError:
    """Return one error whose message lists up to `MAX_LISTED_ITEMS` of `errors` under `heading`."""
    lines = [f"  {error}" for error in errors[:MAX_LISTED_ITEMS]]
    if len(errors) > MAX_LISTED_ITEMS:
        lines.append(f"  ... and {len(errors) - MAX_LISTED_ITEMS} more")
    return UserError("\n".join([heading, *lines]))


def create_unknown_name_error(category: str, name: object, valid_names: Collection[str]) -> UserError:
    """Return an error that suggests the closest valid name, or lists all of them if none is close.

    Args:
        category: what the name refers to, such as "bundle" or "option".
        name: the invalid name.
        valid_names: the accepted names.
    """
    close_matches = get_close_matches(str(name), valid_names, n=1)
    hint = f"Did you mean {close_matches[0]!r}?" if close_matches else f"Choose from: {', '.join(valid_names)}."
    return UserError(f"Unknown {category} {name!r}. {hint}")


def parse_flag(name: str, value: object) -> bool:
    """Convert a Boolean option to `bool`. The command line passes `false` as a string, which is truthy.

    Args:
        name: the option's name, for the error message.
        value: a Boolean, or a key of `FLAG_VALUES` in any letter case.

    Raises:
        UserError: for any other value.
    """
    if str(value).lower() not in FLAG_VALUES:
        raise UserError(f"--{name} must be True or False, but is {value!r}.")
    return FLAG_VALUES[str(value).lower()]
