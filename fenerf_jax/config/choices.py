"""Choices and defaults that the library and the command line share.

This module imports neither JAX nor NumPy, so that `fenerf --help` stays fast.
"""

from typing import Literal

# Data
LabelOrderChoice = Literal["auto", "celebamask", "bisenet", "sofgan"]
DatasetFraming = Literal["auto", "aligned", "cropped"]
PhotoFraming = Literal["auto", "unaligned", "aligned", "cropped"]
ReleasedDataset = Literal["celebahq", "ffhq"]

# Evaluation
ProtocolName = Literal["quick", "released", "full"]
FeatureNetwork = Literal["fid", "inception", "resnet18"]

# Rendering and export
DisplayLayer = Literal["image", "labels", "overlay", "depth", "normals"]
BackgroundCriterion = Literal["label", "opacity"]
CameraPathName = Literal["still", "front", "orbit", "sweep", "zoom"]
Precision = Literal["auto", "float32", "float16", "bfloat16"]
LatentPart = Literal["shape", "texture", "both"]
MeshColors = Literal["texture", "labels"]
ExportedCodes = Literal["z", "face"]

# Inversion and editing
InversionStart = Literal["auto", "encoder", "mean"]
NAMED_CHANGES = (
    "smile",
    "mouth_open",
    "eyes_open",
    "brow_height",
    "nose_width",
    "jaw_width",
    "hairline",
)
DEFAULT_INVERSION_STEPS = 200
DEFAULT_EDIT_STEPS = 100
# With a photo's detail, the likeness does not depend on the field, so its fits are shorter.
DETAIL_INVERSION_STEPS = 60
DETAIL_EDIT_STEPS = 20
