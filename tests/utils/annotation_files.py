"""Write RTSTRUCT, labelme and COCO files."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom

from tests.utils.dicom_files import create_dicom_dataset
from tests.utils.label_files import RAS_TO_LPS
from tests.utils.phantoms import AFFINE

IMAGE_SHAPE = (30, 40)


def create_box_polygon(x_range, y_range):
    """Return the vertices of a polygon along the pixel edges around two half-open index ranges."""
    left, right = np.subtract(x_range, 0.5)
    top, bottom = np.subtract(y_range, 0.5)
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]])


def create_contour(polygon, slice_position, contour_type="CLOSED_PLANAR"):
    """Return an item of a ContourSequence for vertices in voxel coordinates of the phantoms' grid."""
    voxels = np.insert(np.array(polygon, float), 2, slice_position, axis=1)
    points = nib.affines.apply_affine(RAS_TO_LPS @ AFFINE, voxels)
    return create_dicom_dataset(ContourGeometricType=contour_type, ContourData=points.round(3).ravel().tolist())


def write_rtstruct(path, contours_by_name, series_uid=None, frame_uid="1.2.3.4", **tags):
    """Write an RTSTRUCT with one ROI for each name, numbered from 11."""
    frame = create_dicom_dataset(FrameOfReferenceUID=frame_uid)
    if series_uid:
        series = create_dicom_dataset(SeriesInstanceUID=series_uid)
        frame.RTReferencedStudySequence = [create_dicom_dataset(RTReferencedSeriesSequence=[series])]
    dataset = create_dicom_dataset(
        SOPClassUID=pydicom.uid.RTStructureSetStorage,
        SOPInstanceUID="1.2.3.99",
        Modality="RTSTRUCT",
        ReferencedFrameOfReferenceSequence=[frame],
        StructureSetROISequence=[
            create_dicom_dataset(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID=frame_uid)
            for number, name in enumerate(contours_by_name, start=11)
        ],
        ROIContourSequence=[
            create_dicom_dataset(ReferencedROINumber=number, ContourSequence=contours)
            for number, contours in enumerate(contours_by_name.values(), start=11)
        ],
        **tags,
    )
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, implicit_vr=True, little_endian=True, enforce_file_format=True)
    return Path(path)


def write_json_file(path, content):
    """Write `content` as JSON, creating the parent directories."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content))
    return Path(path)


def create_labelme_shape(label, points, shape_type="polygon", **fields):
    """Return an entry of labelme's "shapes"."""
    return {"label": label, "points": np.array(points).tolist(), "shape_type": shape_type, **fields}


def write_labelme(path, shapes, image_path="a.png", shape=IMAGE_SHAPE):
    """Write a labelme file."""
    content = {"shapes": shapes, "imagePath": image_path, "imageHeight": shape[0], "imageWidth": shape[1]}
    return write_json_file(path, content)


def write_coco(path, annotations_by_file, categories=("lesion",), shape=IMAGE_SHAPE):
    """Write a COCO file from a list of (category ID, segmentation) for each file name. Category IDs start at 1."""
    content = {
        "images": [],
        "annotations": [],
        "categories": [{"id": number, "name": name} for number, name in enumerate(categories, start=1)],
    }
    for image_id, (file_name, annotations) in enumerate(annotations_by_file.items(), start=1):
        content["images"].append({"id": image_id, "file_name": file_name, "height": shape[0], "width": shape[1]})
        for category_id, segmentation in annotations:
            annotation = {"image_id": image_id, "category_id": category_id, "segmentation": segmentation}
            content["annotations"].append({"id": len(content["annotations"]) + 1, **annotation})
    return write_json_file(path, content)
