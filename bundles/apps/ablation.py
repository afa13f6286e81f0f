"""Training variants of a network for an equal budget, to measure the contribution of each module."""

from collections.abc import Mapping, Sequence
from itertools import compress, product
from pathlib import Path
from statistics import fmean
from typing import Any

from bundles.apps.runs import train_or_resume
from bundles.config.catalog import METADATA_FILE
from bundles.metrics.statistics import compute_t_interval, format_score, format_table
from bundles.utils.errors import create_unknown_name_error
from bundles.utils.files import read_json

_FIF_UNET_MODULES = ("cose", "csi", "mlf")
_FM_UNET_STAGES = ("encoder", "decoder")
_COMPACT_UNET_FEATURES = [16, 32, 64, 128, 256]


def list_variants(network: Mapping[str, Any], full_size: bool) -> dict[str, dict[str, Any]]:
    """Return the `network_args` of each variant, by name. FIF-UNet's first 16 are its paper's Tables 3 and 4.

    Args:
        network: the `network` of a recipe.
        full_size: whether the plain U-Net has the paper's width instead of the compact one.
    """
    variants: dict[str, dict[str, Any]] = {}
    if network["name"].endswith("FIFUNet"):
        unet_args = {"name": "UNet"} if full_size else {"name": "UNet", "features": _COMPACT_UNET_FEATURES}
        for base_name, base_args in (("fif", {}), ("unet", unet_args)):
            for switches in product((False, True), repeat=len(_FIF_UNET_MODULES)):
                name = "+".join([base_name, *compress(_FIF_UNET_MODULES, switches)])
                variants[name] = {**base_args, **dict(zip(_FIF_UNET_MODULES, switches, strict=True))}
    else:
        for switches in product((False, True), repeat=len(_FM_UNET_STAGES)):
            name = "+".join(["fm", *compress(_FM_UNET_STAGES, switches)])
            variants[name] = {"encoder_feedback": switches[0], "decoder_feedback": switches[1]}
    variants["monai"] = {"name": "monai.UNet"}
    if "encoder" in network:
        variants["smp"] = {"name": "smp.Unet", "encoder": network["encoder"]}
    return variants


def run_ablation(
    bundle_root: Path,
    dataset_dir: Any,
    output_dir: Path,
    variant_names: Sequence[str],
    seed_count: int,
    preset: str,
    **options: Any,
) -> str:
    """Train each variant with each seed. A repeated call resumes its runs.

    Args:
        bundle_root: the bundle's directory.
        dataset_dir: the labeled data, in any form that `load_split` accepts.
        output_dir: the parent directory of the runs.
        variant_names: keys of `list_variants`, or empty for all.
        seed_count: the number of runs of each variant.
        preset: the name of the recipe for all variants.
        options: further overrides of the training config, such as `minutes`.

    Returns:
        The table of `format_ablation_table`.

    Raises:
        UserError: if the preset or a variant is unknown.
    """
    presets = read_json(bundle_root / "configs" / "train.json")["presets"]
    if preset not in presets:
        raise create_unknown_name_error("preset", preset, presets)
    variants = list_variants(presets[preset]["network"], full_size=preset != "compact")
    for name in variant_names:
        if name not in variants:
            raise create_unknown_name_error("row", name, variants)

    runs_by_variant: dict[str, list[dict[str, Any]]] = {name: [] for name in variant_names or variants}
    for name, seed in product(runs_by_variant, range(seed_count)):
        run_dir = output_dir / f"{name}-seed{seed}"
        overrides = {"preset": preset, "network_args": variants[name], "seed": seed, **options}
        train_or_resume(bundle_root, run_dir, dataset_dir=dataset_dir, **overrides)
        runs_by_variant[name].append(read_json(run_dir / METADATA_FILE))
    return format_ablation_table(runs_by_variant)


def format_ablation_table(runs_by_variant: Mapping[str, Sequence[Mapping[str, Any]]]) -> str:
    """Return a Markdown table of each variant's validation Dice, and its difference from the first variant's.

    Args:
        runs_by_variant: for each variant, the content of each run's `model.json`, in the order of the seeds.
    """
    scores_by_variant = {
        name: [run["validation"]["dice"] for run in runs if run["validation"]] for name, runs in runs_by_variant.items()
    }
    baseline_name = next(iter(scores_by_variant))
    table = [["network", "validation Dice", "by seed", f"less {baseline_name} (95% interval)", "steps", "minutes"]]
    for name, runs in runs_by_variant.items():
        scores = scores_by_variant[name]
        table.append(
            [
                name,
                format_score("dice", fmean(scores) if scores else None),
                ", ".join(format_score("dice", score) for score in scores),
                "" if name == baseline_name else _format_difference(scores, scores_by_variant[baseline_name]),
                ", ".join(str(run["training"]["steps"]) for run in runs),
                f"{fmean(run['training']['minutes'] for run in runs):.1f}",
            ]
        )
    return format_table(table)


def _format_difference(scores: Sequence[float], baseline_scores: Sequence[float]) -> str:
    """Format the mean difference in percent, with Student's interval over the seeds, not over the cases."""
    differences = [100 * (score - baseline) for score, baseline in zip(scores, baseline_scores, strict=True)]
    interval = compute_t_interval(differences)
    if interval is None:
        return "".join(f"{difference:+.2f}" for difference in differences)
    return f"{fmean(differences):+.2f} ({interval[0]:+.2f} to {interval[1]:+.2f})"
