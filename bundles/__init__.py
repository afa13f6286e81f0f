"""The run-time components that the five bundles share.

Configs and programs use the names that this module exports, so that the modules which define them can move. Each is
imported on first use, so that `medseg --help` does not wait for PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bundles.segmenter import Segmenter as Segmenter
    from bundles.utils.errors import UserError as UserError

__version__ = "0.5.0"

_EXPORTS = {
    "utils.device": ["get_default_device"],
    "utils.distributed": ["wrap_distributed"],
    "utils.errors": ["UserError"],
    "config.context": ["get_workflow_context"],
    "config.workflow": ["finalize", "has_checkpoint_loader", "initialize"],
    "models.compatibility": ["load_compatible_model", "load_installed_network"],
    "models.losses": ["adapt_loss"],
    "models.optimizers": ["build_loss", "build_optimizer"],
    "models.recipe": ["override_settings"],
    "models.store": ["load_model"],
    "transforms.crop": ["CropToBodyd", "CropToFundusd", "CropToImageRegiond"],
    "transforms.intensity": [
        "CorrectIlluminationd",
        "NormalizeChannelsd",
        "QuantizeIntensityd",
        "StackAdjacentSlicesd",
    ],
    "transforms.io": ["LoadMedicalImaged"],
    "transforms.post": ["FormatForMonaiLabeld", "RemoveSmallComponentsd", "RestrictToAbdomend"],
    "transforms.restore": ["Restored", "ensure_restored", "starts_with_restored"],
    "transforms.spatial": ["OrientSlicesd", "Resampled"],
    "inferers.autocast": ["AutocastInferer"],
    "inferers.slice_inferer": ["BatchedSliceInferer"],
    "data.case_loader": ["CaseDataLoader", "get_case_batch_size"],
    "data.case_transforms": ["LoadLabeld", "ResampleLabeld", "ResolveCased"],
    "data.dataset": ["CompressedCacheDataset"],
    "data.default_subset": ["resolve_subset"],
    "data.distillation": ["build_teacher"],
    "data.patch_loader": ["PatchDataLoader", "index_training_cases"],
    "data.splits": ["load_split"],
    "engines.calibration": ["calibrate_saved_model"],
    "engines.evaluator": ["CaseEvaluator"],
    "engines.initialization": ["build_training_network"],
    "engines.result": ["SegmentationResult"],
    "engines.run_config": ["resolve_run_config"],
    "engines.run_directory": ["RunDirectory"],
    "engines.scorer": ["CaseScorer"],
    "handlers.base": ["TrainingEvents", "TrainingHandler"],
    "handlers.calibration": ["ConfidenceCalibrationHandler"],
    "handlers.checkpoint": ["ResumeCheckpointHandler"],
    "handlers.evaluation_saver": ["EvaluationSaver"],
    "handlers.model_installer": ["ModelInstaller"],
    "handlers.model_saver": ["BestModelSaver"],
    "handlers.monai_handlers": ["connect_monai_handlers"],
    "handlers.run": ["TrainingRunHandler", "WeightInitializationHandler"],
    "handlers.schedule": ["ProgressHandler", "WarmupCosineScheduleHandler", "WeightAveragingHandler"],
    "handlers.segmentation_saver": ["SegmentationSaver"],
    "handlers.stats": ["TrainingStatsHandler"],
    "handlers.step": ["NonFiniteLossHandler", "PrimaryOutputHandler"],
    "handlers.validation": ["FinalValidationHandler", "SiteAveragedDice"],
    "segmenter": ["Segmenter"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    # MONAI Label evaluates a config without its `initialize` step, which would detect an earlier version.
    former_names = import_module(f"{__name__}.config.migration.names")
    if name in former_names.EXPORTS:
        raise former_names.OutdatedConfigError(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
