"""Write label files in the formats of annotation tools, and read them back through the package."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import SimpleITK as sitk
from PIL import Image

from bundles import load_split
from bundles.config.catalog import BUNDLES_DIR, read_class_names
from bundles.io.discovery import resolve_source
from bundles.io.image import ImageSource
from bundles.io.labels import ClassMapping, read_label
from bundles.io.reader import read_image
from tests.utils.dicom_files import create_dicom_dataset
from tests.utils.phantoms import AFFINE, save_image, write_dicom_file

RAS_TO_LPS = np.diag([-1, -1, 1, 1])
CARDIAC_CLASSES = read_class_names(BUNDLES_DIR / "fif_unet_acdc")
ABDOMINAL_CLASSES = read_class_names(BUNDLES_DIR / "fif_unet_synapse")


def read_volume_label(label_paths, image_path, classes):
    """Read the label files of the volume at `image_path`. `classes` is a tuple of class names or their count."""
    image = read_image(resolve_source(Path(image_path), False), False)
    class_mapping = classes if isinstance(classes, int) else ClassMapping(classes)
    return read_label([ImageSource(Path(path)) for path in label_paths], image, class_mapping)


def read_2d_label(label_paths, image_path, class_count=2):
    """Read the label files of the 2D image at `image_path`."""
    image = read_image(ImageSource(Path(image_path)), True)
    return read_label([ImageSource(Path(path)) for path in label_paths], image, class_count)


def read_dataset_labels(dataset_dir, classes, is_2d=False):
    """Return the label of every case in a dataset, mapped with the dataset's label metadata."""
    labels = []
    for case in load_split(dataset_dir, is_2d).select_cases("all"):
        class_mapping = ClassMapping(classes, label_metadata=case.label_metadata)
        labels.append(read_label(case.labels, read_image(case.image, is_2d), class_mapping, case.label_ids))
    return labels


def create_palette_image(indices, palette):
    """Return a palette image. `palette` is a flat list of red, green and blue values."""
    image = Image.fromarray(indices)
    image.putpalette(palette)
    return image


def write_exif_image(path, pixels, orientation, **options):
    """Save `pixels` with an EXIF orientation tag."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    return save_image(path, pixels, exif=exif, **options)


def write_nifti_with_label_table(path, label, names, image_class=nib.Nifti1Image):
    """Write a NIfTI file whose header extension holds `names`, a name for each value, as Caret XML."""
    entries = "".join(f'<Label Key="{value}" Red="1"><![CDATA[{name}]]></Label>\n' for value, name in names.items())
    document = f'<?xml version="1.0"?> <CaretExtension><LabelTable>{entries}</LabelTable></CaretExtension>'
    image = image_class(label, AFFINE)
    image.header.extensions.append(nib.nifti1.Nifti1Extension(0, document.encode()))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nib.save(image, path)


def format_itk_snap_table(names):
    """Return an ITK-SNAP label description with `names`, a name for each value, and one default entry."""
    rows = {0: "Clear Label", **names, 9: "Label 9"}
    return "".join(f'  {value}  255  0  0  1  1  1  "{name}"\r\n' for value, name in rows.items())


def write_seg_nrrd(path, layers, segments, affine=AFFINE, crop=True):
    """Write a 3D Slicer segmentation.

    Args:
        path: output file.
        layers: label maps of shape (X, Y, Z).
        segments: the name, label value and layer index of each segment.
        affine: voxel-to-RAS matrix of the layers.
        crop: whether to crop the layers to their foreground.
    """
    values = np.stack(layers, -1).astype(np.uint8)
    start = [0, 0, 0]
    if crop:
        foreground_indices = np.argwhere(values)[:, :3]
        start = foreground_indices.min(0)
        values = values[tuple(map(slice, start, foreground_indices.max(0) + 1, strict=True))]
    values = values.transpose(2, 1, 0, 3)
    has_multiple_layers = len(layers) > 1
    image = sitk.GetImageFromArray(values if has_multiple_layers else values[..., 0], isVector=has_multiple_layers)
    lps_affine = RAS_TO_LPS @ affine
    spacing = np.linalg.norm(lps_affine[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((lps_affine[:3, :3] / spacing).ravel().tolist())
    image.SetOrigin((lps_affine @ [*start, 1])[:3].astype(float).tolist())
    for index, (name, label_value, layer_index) in enumerate(segments):
        for key, value in {"Name": name, "LabelValue": label_value, "Layer": layer_index}.items():
            image.SetMetaData(f"Segment{index}_{key}", str(value))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, str(path), useCompression=True)
    return Path(path)


def write_dicom_seg(path, masks, affine=AFFINE, segmentation_type="BINARY"):
    """Write a DICOM SEG without empty frames, in descending slice order.

    Args:
        path: output file.
        masks: boolean array of shape (X, Y, Z) for each segment name.
        affine: voxel-to-RAS matrix of the masks.
        segmentation_type: "BINARY", "FRACTIONAL" or "LABELMAP".
    """
    lps_affine = RAS_TO_LPS @ affine
    spacing = np.linalg.norm(lps_affine[:3, :3], axis=0)
    volumes = dict(enumerate(masks.values(), start=1))
    if segmentation_type == "LABELMAP":
        volumes = {None: sum(segment_number * mask for segment_number, mask in volumes.items())}
    frames = []
    per_frame_groups = []
    for segment_number, volume in volumes.items():
        for slice_index in np.flatnonzero(volume.any((0, 1)))[::-1]:
            frames.append(volume[..., slice_index].T.astype(np.uint8))
            position = (lps_affine @ [0, 0, slice_index, 1])[:3].round(5).tolist()
            groups = create_dicom_dataset(PlanePositionSequence=[create_dicom_dataset(ImagePositionPatient=position)])
            if segment_number:
                groups.SegmentIdentificationSequence = [create_dicom_dataset(ReferencedSegmentNumber=segment_number)]
            per_frame_groups.append(groups)
    orientation = (lps_affine[:3, :2] / spacing[:2]).T.ravel().round(7).tolist()
    shared_groups = create_dicom_dataset(
        PlaneOrientationSequence=[create_dicom_dataset(ImageOrientationPatient=orientation)],
        PixelMeasuresSequence=[create_dicom_dataset(PixelSpacing=spacing[1::-1].tolist())],
    )
    descriptions = [
        create_dicom_dataset(SegmentNumber=number, SegmentLabel=name) for number, name in enumerate(masks, start=1)
    ]
    pixels = np.stack(frames)
    tags = {
        "SOPClassUID": pydicom.uid.SegmentationStorage,
        "Modality": "SEG",
        "SegmentationType": segmentation_type,
        "SegmentSequence": descriptions,
        "SharedFunctionalGroupsSequence": [shared_groups],
        "PerFrameFunctionalGroupsSequence": per_frame_groups,
        "NumberOfFrames": len(frames),
        "PixelData": pixels.tobytes(),
    }
    if segmentation_type == "BINARY":
        tags |= {"BitsAllocated": 1, "BitsStored": 1, "HighBit": 0}
        tags["PixelData"] = np.packbits(pixels, bitorder="little").tobytes()
    elif segmentation_type == "FRACTIONAL":
        tags |= {"MaximumFractionalValue": 200, "PixelData": (pixels * 90 + 40).tobytes()}
    return write_dicom_file(path, pixels[0], **tags)
