"""Loading and saving a model directory, in which `model.json` has the checksum of `model.pt`."""

import io
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from bundles.config.catalog import METADATA_FILE, NEXT_METADATA_FILE, WEIGHTS_FILE, find_matching_metadata
from bundles.config.migration.metadata import MODEL_FORMAT_VERSION
from bundles.models.factory import build_network
from bundles.models.metadata import ModelMetadata
from bundles.models.recipe import Preprocessing
from bundles.utils.errors import InputError
from bundles.utils.files import (
    create_timestamped_directory,
    exists,
    is_file,
    lock_directory,
    read_json,
    remove_stale_partial_files,
    write_bytes,
    write_json,
)

_MAX_ERROR_DETAIL_LENGTH = 300  # characters; torch lists every mismatched key


@dataclass(frozen=True)
class Model:
    """Trained weights with their metadata.

    Attributes:
        metadata: content of `model.json`.
        weights: content of `model.pt`, which is a serialized state dict.
    """

    metadata: ModelMetadata
    weights: bytes

    @classmethod
    def from_network(cls, network: nn.Module, metadata: ModelMetadata) -> Self:
        """Serialize the weights of `network`, and store their checksum in a copy of `metadata`."""
        buffer = io.BytesIO()
        torch.save(_export_state_dict(network, metadata.recipe.save_fp16), buffer)
        weights = buffer.getvalue()
        return cls(metadata.model_copy(update={"sha256": sha256(weights).hexdigest()}), weights)

    @property
    def preprocessing(self) -> Preprocessing:
        """The preprocessing that the model was trained with."""
        return self.metadata.recipe.preprocessing

    @cached_property
    def network(self) -> nn.Module:
        """The trained network, on the CPU and in eval mode."""
        return self._load_state_dict(build_network(self.metadata.recipe, len(self.metadata.classes)))

    def get_state_dict(self) -> dict[str, Tensor]:
        """Deserialize the weights to the CPU."""
        return torch.load(io.BytesIO(self.weights), map_location="cpu", weights_only=True)

    def load_weights_into(self, network: nn.Module) -> nn.Module:
        """Load the weights into `network`, and return it in eval mode.

        Args:
            network: the config's network, which is either `self.network` or a custom one.

        Raises:
            InputError: if the keys or shapes of the weights do not match `network`.
        """
        is_loaded = network is vars(self).get("network")  # `self.network` would build the network
        return network if is_loaded else self._load_state_dict(network)

    def save_to_directory(self, model_dir: Path) -> None:
        """Write both files to `model_dir`. After an interruption, either the previous model or this one loads."""
        staged_path = model_dir / NEXT_METADATA_FILE
        if exists(staged_path) and find_matching_metadata(model_dir) == staged_path:
            staged_path.replace(model_dir / METADATA_FILE)  # completes an interrupted save
        write_json(staged_path, self.metadata.model_dump(mode="json"))
        write_bytes(model_dir / WEIGHTS_FILE, self.weights)
        staged_path.replace(model_dir / METADATA_FILE)

    def install_in_directory(self, model_dir: Path) -> Path | None:
        """Save the model to a bundle's `models/` under a lock, after backing up the installed model.

        Returns:
            The backup directory, or None if there was no model or its weights are identical.
        """
        with lock_directory(model_dir):
            remove_stale_partial_files(model_dir, recursive=True)
            backup_dir = self._back_up_installed_model(model_dir)
            self.save_to_directory(model_dir)
        return backup_dir

    def _back_up_installed_model(self, model_dir: Path) -> Path | None:
        """Copy the model in `model_dir` to a new directory under `replaced/`, if its weights differ from these."""
        if not has_model(model_dir):
            return None
        installed_weights = (model_dir / WEIGHTS_FILE).read_bytes()
        if installed_weights == self.weights:
            return None
        backup_dir = create_timestamped_directory(model_dir / "replaced", "model")
        write_bytes(backup_dir / WEIGHTS_FILE, installed_weights)
        metadata_path = find_matching_metadata(model_dir, installed_weights) or model_dir / METADATA_FILE
        if exists(metadata_path):
            write_bytes(backup_dir / METADATA_FILE, metadata_path.read_bytes())
        return backup_dir

    def _load_state_dict(self, network: nn.Module) -> nn.Module:
        """Load the weights strictly, and return `network` in eval mode."""
        try:
            network.load_state_dict(self.get_state_dict())
        except RuntimeError as error:
            detail = str(error)[:_MAX_ERROR_DETAIL_LENGTH]
            raise InputError(WEIGHTS_FILE, f"does not match the network: {detail}") from error
        return network.eval()


def has_model(model_dir: Path) -> bool:
    """Return whether `model_dir` contains `model.pt`."""
    return is_file(model_dir / WEIGHTS_FILE)


def load_model(model_dir: Path | str) -> Model:
    """Read the model in `model_dir`, and upgrade its metadata in memory if an earlier release wrote it.

    Raises:
        InputError: if a file is missing or invalid, the checksum does not match, or the format version is unsupported.
    """
    model_dir = Path(model_dir)
    if not has_model(model_dir):
        raise InputError(
            model_dir, f"has no {WEIGHTS_FILE}. Train the bundle first, or name a model with `--model_dir`."
        )
    weights_path = model_dir / WEIGHTS_FILE
    weights = weights_path.read_bytes()
    metadata_path = find_matching_metadata(model_dir, weights)
    if metadata_path is None:
        reason = "does not match the checksum in" if exists(model_dir / METADATA_FILE) else "has no"
        raise InputError(weights_path, f"{reason} {METADATA_FILE}. Copy both files from the same run.")
    content = read_json(metadata_path)
    format_version = content.get("format_version")
    if format_version not in range(1, MODEL_FORMAT_VERSION + 1):
        raise InputError(
            metadata_path,
            f"has format version {format_version}, but this release reads 1 to {MODEL_FORMAT_VERSION}. "
            "Upgrade medseg-bundles.",
        )
    return Model(ModelMetadata.parse_values(content, metadata_path), weights)


def _export_state_dict(network: nn.Module, use_fp16: bool) -> dict[str, Tensor]:
    """Return a state dict on the CPU, in which a parameter with two names is one tensor and so is stored once."""
    state_dict = network.state_dict(keep_vars=True)
    tensors_by_id: dict[int, Tensor] = {}
    for tensor in state_dict.values():
        # 1D tensors keep their dtype: they are small, and a running variance can exceed the range of float16.
        is_weight = tensor.ndim > 1 and tensor.is_floating_point()
        dtype = torch.float16 if use_fp16 and is_weight else tensor.dtype
        tensors_by_id[id(tensor)] = tensor.detach().to("cpu", dtype).contiguous()
    return {name: tensors_by_id[id(tensor)] for name, tensor in state_dict.items()}
