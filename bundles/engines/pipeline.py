"""A bundle's inference config as a function from an image to its mask."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from monai.bundle import ConfigParser
from monai.bundle.utils import merge_kv
from monai.inferers import Inferer
from torch import nn

from bundles.config.migration.configs import read_upgraded_config
from bundles.config.template import infer_modality, render_config
from bundles.engines.evaluator import add_prediction_statistics, ensure_metadata, stack_images
from bundles.inferers.adapter import adapt_inferer
from bundles.inferers.slice_inferer import BatchedSliceInferer
from bundles.models.ensemble import ModelDirectories, load_models
from bundles.models.store import Model
from bundles.quality.statistics import StatisticsCollector
from bundles.transforms.restore import convert_tensor_to_mask, ensure_restored
from bundles.utils.errors import unwrap_config_errors
from bundles.utils.reference import Item


@dataclass(frozen=True)
class InferencePipeline:
    """The components of an inference config, which run without an evaluator."""

    model: Model
    device: torch.device
    preprocessing: Callable[[Any], Any]
    network: nn.Module
    inferer: Inferer
    postprocessing: Callable[[Any], Any]

    @classmethod
    def from_config(
        cls,
        bundle_root: Path | None,
        model_dir: ModelDirectories,
        device: torch.device,
        overlays: Sequence[Path] = (),
        **overrides: Any,
    ) -> Self:
        """Build the pipeline of a bundle's inference config.

        Args:
            bundle_root: the bundle's directory, or None for the template of the model's modality.
            model_dir: a model directory, a cross-validation's directory, or a list of these.
            device: the device for the network.
            overlays: config files to apply after the bundle's.
            overrides: values by config key, such as `precision`.
        """
        if bundle_root is None:
            settings = load_models(model_dir).preprocessing
            config = render_config("inference.json", infer_modality(settings.model_dump()))
        else:
            config = read_upgraded_config(bundle_root, "inference.json")
        parser = ConfigParser(config)
        for overlay in overlays:
            for key, value in ConfigParser.load_config_file(overlay).items():
                merge_kv(parser, key, value)
        parser.update({"bundle_root": bundle_root, "model_dir": model_dir, "device": device, **overrides})
        with unwrap_config_errors():
            model = parser.get_parsed_content("model")
            return cls(
                model=model,
                device=device,
                preprocessing=parser.get_parsed_content("preprocessing"),
                network=model.load_weights_into(parser.get_parsed_content("network")).to(device),
                inferer=adapt_inferer(parser.get_parsed_content("inferer")),
                postprocessing=ensure_restored(parser.get_parsed_content("postprocessing")),
            )

    def set_weight_check(self, is_enabled: bool) -> None:
        """Set whether each prediction checks that the weights of `network` are unchanged. It does by default."""
        if isinstance(self.inferer, BatchedSliceInferer):
            self.inferer.network_cache.check_weights = is_enabled

    def predict_mask(self, image: Any) -> np.ndarray:
        """Return the uint8 mask of `image`, which is anything that `LoadMedicalImaged` accepts."""
        (output,) = self.predict_batch([self.preprocess_image(image)])
        return convert_tensor_to_mask(output["pred"])

    def preprocess_image(self, image: Any) -> Item:
        """Return the preprocessed item of `image`, which is anything that `LoadMedicalImaged` accepts."""
        with unwrap_config_errors():
            return self.preprocessing({"image": image})

    def predict_batch(self, items: Sequence[Item], collect_statistics: bool = False) -> list[Item]:
        """Return each of `items` with its postprocessed "pred".

        Args:
            items: preprocessed items whose images have one shape.
            collect_statistics: add "statistics" to each, if the inferer is a `BatchedSliceInferer`.
        """
        has_statistics = collect_statistics and isinstance(self.inferer, BatchedSliceInferer)
        collectors = [StatisticsCollector()] if has_statistics else []
        with unwrap_config_errors(), torch.no_grad():
            predictions = self.inferer(stack_images(items).to(self.device), self.network, *collectors)
            outputs = [
                self.postprocessing({**item, "pred": ensure_metadata(prediction, item["image"])})
                for item, prediction in zip(items, predictions, strict=True)
            ]
        for collector in collectors:
            add_prediction_statistics(collector, outputs)
        return outputs
