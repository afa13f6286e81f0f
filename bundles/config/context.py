"""The running workflow's config, directory and overrides, as a value that configs pass to objects.

MONAI gives a config no access to these, so `get_workflow_context` reads them from MONAI's stack frames. No other
module inspects the stack or uses the parser's resolver.
"""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monai.bundle import ConfigComponent, ConfigParser, ConfigWorkflow
from monai.utils import ensure_tuple

from bundles.utils.errors import UserError


@dataclass(frozen=True)
class WorkflowContext:
    """What is known about the config that is being evaluated.

    Attributes:
        config: the config's content, with overlays and overrides applied and nothing evaluated.
        config_files: the files from which it was read, if they are known.
        overrides: the overrides as they were given, before MONAI rewrote them.
        config_dir: the directory of the first config file, if it is known.
    """

    config: Mapping[str, Any]
    config_files: tuple[Path, ...]
    overrides: Mapping[str, Any]
    config_dir: Path | None
    _parser: ConfigParser = field(repr=False)

    @property
    def bundle_root(self) -> str:
        """The directory of the bundle that contains the config."""
        if self.config_dir is None:
            raise UserError("The config's directory is unknown. Set `bundle_root` to the bundle's directory.")
        return str(self.config_dir.resolve().parent)

    def resolve_key(self, key: str) -> Any:
        """Return the value of config key `key`. Unlike a reference, this evaluates it only when called."""
        return self._parser.get_parsed_content(key)

    def create_instance(self, key: str) -> Any:
        """Return a new instance of the component at `key`, or its value if `key` is not a component."""
        value = self.resolve_key(key)
        item = self._parser.ref_resolver.get_item(key)
        return item.instantiate() if isinstance(item, ConfigComponent) else value

    def set_value(self, key: str, value: Any) -> None:
        """Make references to `key` resolve to `value`, without parsing it."""
        self._parser.ref_resolver.resolved_content[key] = value


def get_workflow_context() -> WorkflowContext:
    """Return the context of the calling config. Only a config expression may call this.

    Raises:
        UserError: if no `ConfigParser` is on the call stack.
    """
    frames = list(_iterate_monai_frames())
    parser = _find_instance(frames, ConfigParser)
    if parser is None:
        raise UserError("get_workflow_context() must be called from a config expression.")
    # MONAI's export and verification commands name the variable `config_file_`.
    file_lists = (variables.get("config_file") or variables.get("config_file_") for variables in frames)
    config_files = tuple(Path(file) for file in ensure_tuple(next(filter(None, file_lists), ())))
    config_dir = config_files[0].parent if config_files else None
    if workflow := _find_instance(frames, ConfigWorkflow):
        config_dir = workflow.config_root_path
    overrides: Mapping[str, Any] = next((variables["override"] for variables in frames if "override" in variables), {})
    config = {key: value for key, value in parser.get().items() if key != "_meta_"}
    return WorkflowContext(config, config_files, overrides, config_dir, parser)


def _iterate_monai_frames() -> Iterator[Mapping[str, Any]]:
    """Yield the local variables of each `monai.bundle` frame on the stack, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("monai.bundle"):
            yield frame.f_locals
        frame = frame.f_back


def _find_instance[T](frames: list[Mapping[str, Any]], expected_type: type[T]) -> T | None:
    instances = (variables.get("self") for variables in frames)
    return next((instance for instance in instances if isinstance(instance, expected_type)), None)
