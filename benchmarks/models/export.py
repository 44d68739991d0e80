"""Exports the networks from torch, and writes their graphs without the large weights.

Run `python -m benchmarks.models.export [NAME...]` with torch, torchvision and transformers installed.
The committed graphs come from torch 2.14.1, torchvision 0.29.1 and transformers 5.27.1.
"""

import io
import sys
from collections.abc import Sequence

import onnx
import torch
import transformers
from huggingface_hub import hf_hub_download
from torchvision import models

from benchmarks.models import graph_path
from benchmarks.models.calibrate import calibrate
from benchmarks.models.encoders import ENCODERS
from benchmarks.models.networks import Recognizer, UNet, Yolo
from benchmarks.models.pretrained import strip_pretrained

MOBILEVIT_XXS = transformers.MobileViTConfig(
    hidden_sizes=[64, 80, 96],
    neck_hidden_sizes=[16, 16, 24, 48, 64, 80, 320],
    expand_ratio=2.0,
    num_labels=1000,
)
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
    "mobilevit": lambda: transformers.MobileViTForImageClassification(MOBILEVIT_XXS),
    "recognizer": Recognizer,
}
PRETRAINED = {
    "vit": transformers.ViTForImageClassification.from_pretrained,
    "whisper": lambda repository: transformers.WhisperModel.from_pretrained(repository).encoder,
}


def export(name: str) -> onnx.ModelProto:
    """The network without its weights. Its batch is symbolic, as is each size that it lets vary."""
    if name in PRETRAINED:
        encoder = ENCODERS[name]
        assert encoder.repository
        model = _trace(PRETRAINED[name](encoder.repository), encoder.shape[1:], {0: "batch"})
        strip_pretrained(model, hf_hub_download(encoder.repository, encoder.file))
        return model
    network = NETWORKS[name]()
    for key, parameter in network.named_parameters():
        if key.endswith("bias"):
            torch.nn.init.normal_(parameter)  # The exporter merges equal tensors.
    for module in network.modules():
        if isinstance(module, torch.nn.LayerNorm):
            torch.nn.init.normal_(module.weight, 1, 0.1)
    axes = {0: "batch", 2: "height", 3: "width"}
    if name in ENCODERS:
        shape = ENCODERS[name].shape[1:]
        return calibrate(_trace(network, shape, axes), [(4, *shape)])
    return calibrate(_trace(network, (3, 64, 64), axes, ["boxes", "scores"] if name == "yolo" else ["y"]))


def _trace(
    network: torch.nn.Module, shape: Sequence[int], axes: dict[int, str], outputs: Sequence[str] = ("y",)
) -> onnx.ModelProto:
    file = io.BytesIO()
    torch.onnx.export(
        network.eval(),
        (torch.zeros(2, *shape),),
        file,
        input_names=["x"],
        output_names=list(outputs),
        dynamic_axes={"x": axes},
        opset_version=17,
        dynamo=False,
    )
    return onnx.load_from_string(file.getvalue())


if __name__ == "__main__":
    for name in sys.argv[1:] or (*NETWORKS, *PRETRAINED):
        onnx.save(export(name), graph_path(name))
