"""The directory of a training run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bundles.models.store import has_model
from bundles.utils import distributed
from bundles.utils.errors import InputError, UserError
from bundles.utils.files import create_timestamped_directory, exists, lock_directory

RUN_FILE = "run.json"
CONFIG_FILE = "config.json"
SPLIT_FILE = "split.json"
CHECKPOINT_FILE = "checkpoint.pt"


class RunDirectory:
    """Where a run writes its files. Nothing is created before `acquire` is entered.

    Args:
        bundle_root: the bundle's directory, after which a new directory is named.
        output_dir: the directory of a new run. The default is a new directory under `runs/`.
        resume: the directory of a run to resume.
    """

    def __init__(
        self, bundle_root: str | Path, output_dir: str | Path | None = None, resume: str | Path | None = None
    ) -> None:
        if resume is not None and output_dir and Path(output_dir).resolve() != Path(resume).resolve():
            raise UserError(f"A resumed run writes to {resume}, not to {output_dir}. Leave out `--output_dir`.")
        self.is_resumed = resume is not None
        self._bundle_name = Path(bundle_root).name
        given_path = resume or output_dir
        self._path = Path(given_path).absolute() if given_path else None

    @property
    def path(self) -> Path:
        """The absolute path. Without `output_dir` or `resume`, it is known only after `acquire`."""
        if self._path is None:
            raise RuntimeError("The run directory has no path before the run has started.")
        return self._path

    @property
    def checkpoint_path(self) -> Path:
        """The path of the checkpoint from which the run can be resumed."""
        return self.path / CHECKPOINT_FILE

    @contextmanager
    def acquire(self) -> Iterator[None]:
        """Create the directory, and lock it against other runs. Enter this on every rank.

        Raises:
            InputError: if the directory is locked, or if it holds a run that is not being resumed.
        """
        with ExitStack() as resources:
            if distributed.is_main_process():
                self._path = self._path or create_timestamped_directory(Path("runs"), self._bundle_name).absolute()
                resources.enter_context(lock_directory(self.path, wait=False))
                if not self.is_resumed and (has_model(self.path) or exists(self.checkpoint_path)):
                    raise InputError(
                        self.path, "already holds a run. Continue it with `--resume`, or choose another `--output_dir`."
                    )
            self._path = distributed.all_gather_items([self._path])[0]
            yield
