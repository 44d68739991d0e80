"""Classifies a photograph with the pretrained timm/resnet18.a1_in1k, in fp32 and in fp16.

    pip install -e '.[examples]'
    python examples/classify.py [PHOTO]

The first run downloads 47 MB of weights from the Hugging Face hub. The default photograph is by Rachel
Michetti, courtesy of Pikolo Espresso Bar (CC0, from scikit-image's sample data).
"""

import argparse
import json
import re
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import snaplight as sl

HERE = Path(__file__).resolve().parent


def pretrained_resnet18() -> onnx.ModelProto:
    """Puts timm's weights into the exported ResNet-18 graph, whose nodes are named after torch's modules."""
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    model = onnx.load(HERE.parent / "benchmarks/models/graphs/resnet18.onnx")
    arrays = {"fc.weight": weights["fc.weight"], "fc.bias": weights["fc.bias"]}
    for node in model.graph.node:
        if node.op_type == "Conv":
            # "/layer1/layer1.0/conv1/Conv" is layer1.0.conv1, and has layer1.0.bn1 folded into it.
            conv = re.sub(r"(\w+)/\1\.", r"\1.", node.name).removesuffix("/Conv")[1:].replace("/", ".")
            norm = conv.replace("conv", "bn").replace("downsample.0", "downsample.1")
            scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
            arrays[node.input[1]] = weights[f"{conv}.weight"] * scale[:, None, None, None]
            arrays[node.input[2]] = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale
    for tensor in model.graph.initializer:
        tensor.raw_data = arrays[tensor.name].tobytes()
    for dim, extent in zip(model.graph.input[0].type.tensor_type.shape.dim, (1, 3, 224, 224), strict=True):
        dim.dim_value = extent
    return model


def class_names() -> dict[str, str]:
    """ImageNet's class names. timm's repository has none, so they come from another model's settings."""
    return json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_bytes())["id2label"]


def read_photo(path: Path) -> np.ndarray:
    """The centre of a photograph as the network was trained to see it."""
    photo = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    pixels = np.asarray(ImageOps.fit(photo, (224, 224), bleed=0.025)) / 255
    normalised = (pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return np.ascontiguousarray(normalised.transpose(2, 0, 1)[None], np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description="Classify a photograph with ResNet-18.")
    parser.add_argument("photo", nargs="?", type=Path, default=HERE / "espresso.jpg")
    try:
        x = read_photo(parser.parse_args().photo)
    except OSError as error:
        parser.error(str(error))
    network, names = pretrained_resnet18(), class_names()
    for dtype in ("float32", "float16"):
        model = sl.compile(network, target="adreno-740", dtype=dtype)
        logits = model.run({"x": x})[0][0].astype(np.float64)
        odds = np.exp(logits - logits.max())
        best = (f"{names[str(i)].split(',')[0]} {odds[i] / odds.sum():.1%}" for i in np.argsort(-odds)[:3])
        print(f"{dtype}: {', '.join(best)}")


if __name__ == "__main__":
    main()
