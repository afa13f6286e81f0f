"""FIF-UNet, FM-Unet, their modules and their losses.

The package depends on torch and timm, and its `accelerate` subpackage also on NumPy and SciPy. It imports neither
MONAI nor `bundles`.
"""

from shared_networks.accelerate import freeze
from shared_networks.blocks import UpConv
from shared_networks.cose import CoSE
from shared_networks.csi import CIU, CSI, SIU
from shared_networks.fif_unet import FIFUNet, UNet
from shared_networks.fm_unet import FMUnet
from shared_networks.losses import BCEDiceLoss, MutationLoss
from shared_networks.mlf import MLF

__all__ = [
    "CIU",
    "CSI",
    "MLF",
    "SIU",
    "BCEDiceLoss",
    "CoSE",
    "FIFUNet",
    "FMUnet",
    "MutationLoss",
    "UNet",
    "UpConv",
    "freeze",
]
