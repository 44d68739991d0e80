"""Exports the networks from torch, and writes their graphs without the large weights.

Run `python -m benchmarks.models.export [NAME...]` with torch, torchvision, onnx and onnxruntime installed.
The committed graphs come from torch 2.14.1 and torchvision 0.29.1.
"""

import io
import sys

import onnx
import torch
from torchvision import models

from benchmarks.models import NAMES, graph_path
from benchmarks.models.calibrate import calibrate
from benchmarks.models.networks import UNet, Yolo

NETWORKS = {
    "resnet18": models.resnet18,
    "resnet50": models.resnet50,
    "mobilenet_v2": models.mobilenet_v2,
    "mobilenet_v3": models.mobilenet_v3_large,
    "efficientnet_b0": models.efficientnet_b0,
    "shufflenet_v2": models.shufflenet_v2_x1_0,
    "squeezenet": models.squeezenet1_1,
    "unet": UNet,
    "yolo": Yolo,
}


def export(name: str) -> onnx.ModelProto:
    """The network as torch exports it, with a symbolic batch, height and width."""
    network = NETWORKS[name]().eval()
    for key, parameter in network.named_parameters():
        if key.endswith("bias"):
            torch.nn.init.normal_(parameter)  # The exporter merges equal tensors.
    file = io.BytesIO()
    torch.onnx.export(
        network,
        (torch.zeros(2, 3, 64, 64),),
        file,
        input_names=["x"],
        output_names=["boxes", "scores"] if name == "yolo" else ["y"],
        dynamic_axes={"x": {0: "batch", 2: "height", 3: "width"}},
        opset_version=17,
        dynamo=False,
    )
    return onnx.load_from_string(file.getvalue())


if __name__ == "__main__":
    for name in sys.argv[1:] or NAMES:
        onnx.save(calibrate(export(name)), graph_path(name))
