"""The code blocks of the README and the task pages, run in process on tiny bundles and synthetic data."""

import configparser
import json
import re
import shlex
import shutil
from pathlib import Path

import fire
import monai.bundle
import pytest

from bundles.config.catalog import BUNDLES_DIR
from tests.docs.pages import DOCS_DIR, read_code_blocks
from tests.utils.phantoms import (
    create_2d_phantom,
    create_ct_phantom,
    create_synthetic_dataset,
    save_image,
    write_dicom_series,
)
from tests.utils.tiny_bundles import run_cli

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

# Each page, and a file that one of its last commands writes.
EXPECTED_OUTPUTS = {
    "README.md": "evaluations/*/report.html",
    "docs/segment.md": "monai_masks/ct_seg.nii.gz",
    "docs/review.md": "results/cases.csv",
    "docs/finetune.md": "segmentations/*_seg.png",
    "docs/new-task.md": "release/hip_v*.zip",
    "docs/study.md": "segmentations/*_prob.tif",
    "docs/reproduce.md": "runs/fm_unet_busi-ablation/*/model.pt",
    "docs/python.md": "ct_seg.nii.gz",
    "docs/changing.md": "runs/*/model.pt",
    "docs/sharing.md": "model.ts",
}
# These pages only create environments and start a server. `.ci/check-install` and tests/label cover them.
INSTALLATION_PAGES = {"docs/installation.md", "docs/monai-label.md"}
SHORTENED_OPTIONS = {
    r"--(epochs|minutes) [\d.]+": "--epochs 1",
    r"--folds \d+": "--folds 2",
    r"^medseg finetune": "medseg finetune --folds 2",
}


@pytest.fixture
def workspace(tiny_bundles):
    """Create the files that the pages name. A bundle in the working directory takes precedence over the shipped one."""
    for layout, bundle_root in tiny_bundles.items():
        replace_paper_presets(shutil.copytree(bundle_root, bundle_root.name))
        create_synthetic_dataset(layout, f"data/{layout}")
    create_synthetic_dataset("acdc", "data/acdc", [3])  # a test patient
    shutil.copytree(DOCS_DIR / "overlays", "docs/overlays")

    ct_image, ct_label = create_ct_phantom()
    save_image("scans/ct.nii.gz", ct_image)
    save_image("other_masks/ct.nii.gz", ct_label)
    write_dicom_series("dicom/series", ct_image)
    for seed in range(4):
        ct_image, ct_label = create_ct_phantom(seed)
        save_image(f"data/hip/images/case{seed}.nii.gz", ct_image)
        save_image(f"data/hip/labels/case{seed}.nii.gz", ct_label.clip(max=2))

    save_image("ultrasound.png", create_2d_phantom()[0])
    for seed in range(6):
        image, label = create_2d_phantom(seed)
        for directory in ("labeled/images", "our_data/images", "new_patients"):
            save_image(f"{directory}/case{seed}.png", image)
        for directory in ("labeled/labels", "our_data/labels", "second_reader"):
            save_image(f"{directory}/case{seed}.png", label * 255)


def replace_paper_presets(bundle_root):
    """Give every preset the tiny recipe of `compact`, for one epoch."""
    path = Path(bundle_root, "configs/train.json")
    config = json.loads(path.read_text("utf-8"))
    recipe = config["presets"]["compact"] | {"epochs": 1}
    if recipe["sigmoid_output"]:  # the ablation rows set arguments of FM-Unet
        recipe["network"] = {"name": "FMUnet", "features": [4, 4]}
    config["presets"] = dict.fromkeys(config["presets"], recipe)
    path.write_text(json.dumps(config), "utf-8")


def get_declared_extras():
    config = configparser.ConfigParser()
    config.read(BUNDLES_DIR / "setup.cfg", "utf-8")
    return set(config["options.extras_require"])


def run_command(line):
    for pattern, replacement in SHORTENED_OPTIONS.items():
        line = re.sub(pattern, replacement, line)
    match shlex.split(line, comments=True):
        case [] | ["python", "-m", "pytest"]:
            pass
        case ["medseg", *arguments]:
            assert run_cli(*arguments) == 0, line
        case ["python", "-m", "monai.bundle", *arguments]:
            fire.Fire(monai.bundle, arguments)
        case ["python", "-m", "pip", "install", *_, requirement]:
            assert set(requirement.strip(".[]").split(",")) <= get_declared_extras(), line
        case _:
            pytest.fail(f"No runner for the command {line!r}.")


@pytest.mark.parametrize("page", EXPECTED_OUTPUTS)
def test_code_blocks_run_in_order(page, workspace):
    namespace = {}
    for language, code in read_code_blocks(BUNDLES_DIR / page):
        if language == "sh":
            for line in code.splitlines():
                run_command(line)
        elif language == "python":
            exec(compile(code, page, "exec"), namespace)
    assert list(Path().glob(EXPECTED_OUTPUTS[page]))


def test_every_task_page_is_run():
    task_section = (DOCS_DIR / "index.md").read_text("utf-8").split("\n## ")[1]
    task_pages = {f"docs/{name}" for name in re.findall(r"\((.+\.md)\)", task_section)}
    assert task_pages == EXPECTED_OUTPUTS.keys() - {"README.md"} | INSTALLATION_PAGES
