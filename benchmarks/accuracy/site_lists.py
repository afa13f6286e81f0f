"""The datalists for those sites of the shipped models that a directory alone does not describe.

    python -m benchmarks.accuracy.site_lists DATA

writes them to DATA/lists.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import SimpleITK as sitk

from benchmarks.accuracy.isic_list import list_isic_2018_cases
from bundles.data.splits import load_split
from bundles.utils.files import write_json

type Datalist = list[dict[str, str]]

# The labeled data of each bundle, relative to DATA. The dataset of its paper is first.
SITES = {
    "fif_unet_synapse": ["synapse"],
    "fif_unet_acdc": ["acdc"],
    "fm_unet_busi": ["busi", "lists/bus_uclm.json", "sites/breast", "lists/bus_bra.json"],
    "fm_unet_isic": ["isic", "sites/isic2018"],
    "fm_unet_stare": ["stare", "lists/stare_vk.json", "lists/chase_db1.json", "sites/hrf"],
}


def list_patient_cases(site_dir: Path, get_patient_id: Callable[[str], str]) -> Datalist:
    """Return the cases in `site_dir`, grouped by the patient that `get_patient_id` derives from a file's stem."""
    return [
        {"image": str(path), "label": str(site_dir / "labels" / f"{path.stem}.png"), "group": get_patient_id(path.stem)}
        for path in sorted((site_dir / "images").iterdir())
    ]


def list_second_observer_cases(stare_dir: Path) -> dict[str, Datalist]:
    """Return STARE in its usual split, with the labels of the observer who annotated more of the thin vessels."""
    split = load_split(stare_dir, is_2d=True, layout="stare")
    return {
        subset: [
            {"image": str(case.image.path), "label": str(next(stare_dir.rglob(f"{case.name}.vk.*")))} for case in cases
        ]
        for subset, cases in {"training": split.train, "validation": split.val}.items()
    }


def write_negative_case(series_dir: Path, output_dir: Path) -> Datalist:
    """Convert a CT series that shows no class to NIfTI with an empty label. Gantry tilt is not corrected."""
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(series_dir)))
    image_path = str(output_dir / f"{series_dir.name}.nii.gz")
    label_path = str(output_dir / f"{series_dir.name}_label.nii.gz")
    sitk.WriteImage(image, image_path)
    sitk.WriteImage(image * 0, label_path)
    return [{"image": image_path, "label": label_path}]


def write_datalists(data_dir: Path) -> None:
    """Write all datalists to `lists` in `data_dir`."""
    lists_dir = data_dir / "lists"
    lists_dir.mkdir(exist_ok=True)
    write_json(lists_dir / "bus_uclm.json", list_patient_cases(data_dir / "sites/bus_uclm", lambda stem: stem[:4]))
    write_json(lists_dir / "chase_db1.json", list_patient_cases(data_dir / "sites/chase_db1", lambda stem: stem[:-1]))
    write_json(lists_dir / "bus_bra.json", list_patient_cases(data_dir / "sites/bus_bra", lambda stem: stem[4:8]))
    write_json(lists_dir / "isic2018.json", list_isic_2018_cases(data_dir))
    write_json(lists_dir / "stare_vk.json", list_second_observer_cases(data_dir / "stare"))
    write_json(lists_dir / "head_ct.json", write_negative_case(data_dir / "head_ct", lists_dir))


if __name__ == "__main__":
    write_datalists(Path(os.path.abspath(sys.argv[1])))
