"""This example classifies an image with ResNet-18, which runs on the server.

python -m examples.resnet photo.jpg                      # starts a server of its own
python -m examples.resnet photo.jpg --server localhost:50051 --dtype float16

The weights (47 MB) and the class names come from Hugging Face, unless files are given.
"""

import argparse
import contextlib
import json
import logging
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from PIL import Image, ImageOps
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

import hotrows
from examples.local_server import LocalServer

WEIGHTS = "timm/resnet18.a1_in1k", "model.safetensors"
# This file lists ImageNet's class names, in the order that the weights use.
CLASSES = "microsoft/resnet-50", "config.json"
# The weights were trained on images that were cropped and normalised with these values.
SIDE, CROP = 224, 0.95
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Block(nn.Module):
    """A `Block` is ResNet's basic residual block, with two 3x3 convolutions."""

    def __init__(self, before: int, width: int) -> None:
        super().__init__()
        stride = width // before
        self.conv1 = nn.Conv2d(before, width, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)
        self.downsample = nn.Sequential()
        if stride > 1:
            shrink = nn.Conv2d(before, width, 1, stride, bias=False)
            self.downsample.extend([shrink, nn.BatchNorm2d(width)])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        inner = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(inner)) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    """`ResNet18` is the network, with its layers named as they are in the weights file."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(before, width), Block(width, width))
            for before, width in ((64, 64), (64, 128), (128, 256), (256, 512))
        )
        self.pool, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(512, 1000)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(images)).relu(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(self.pool(x).flatten(1))


def pretrained(weights: str | Path) -> nn.Module:
    model = ResNet18()
    model.load_state_dict(load_file(weights))
    return model.eval()


def export(model: nn.Module, path: Path) -> Path:
    torch.onnx.export(
        model,
        (torch.zeros(2, 3, SIDE, SIDE),),
        path,
        input_names=["images"],
        output_names=["logits"],
        dynamic_shapes=[{0: torch.export.Dim("batch")}],
        verbose=False,
    )
    return path


def pixels(path: str | Path) -> NDArray[np.float32]:
    """Return the normalised centre crop of an image, with the shape [3, SIDE, SIDE]."""
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image).convert("RGB")
    middle = ImageOps.fit(upright, (SIDE, SIDE), Image.Resampling.BICUBIC, bleed=(1 - CROP) / 2)
    return np.asarray((np.asarray(middle) / 255 - MEAN) / STD, np.float32).transpose(2, 0, 1)


def classify(model: hotrows.Model, image: NDArray[np.float32]) -> NDArray[Any]:
    """Return each class's probability."""
    logits = model.run({"images": image[None]})["logits"][0]
    odds: NDArray[Any] = np.exp(logits - logits.max())
    odds /= odds.sum()
    return odds


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("image")
    parser.add_argument("--server", help="the address of a running `hotrows serve`")
    parser.add_argument("--dtype", choices=["float16", "bfloat16"])
    parser.add_argument("--weights", help=f"a copy of {'/'.join(WEIGHTS)}")
    parser.add_argument("--classes", help="a text file with each class's name on a line")
    return parser.parse_args()


def _classes(path: str | None) -> list[str]:
    if path is None:
        names = json.loads(Path(hf_hub_download(*CLASSES)).read_bytes())["id2label"]
        return [names[str(number)] for number in range(len(names))]
    if len(lines := Path(path).read_text("utf-8-sig").strip().splitlines()) != 1000:
        sys.exit(f"{path} has {len(lines):,} lines, but the model has 1,000 classes")
    return lines


def main() -> None:
    options = _options()
    # Silence the messages about torch's internals that every ONNX export prints.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
    image, classes = pixels(options.image), _classes(options.classes)
    weights = options.weights or hf_hub_download(*WEIGHTS)
    try:
        network = pretrained(weights)
    except (SafetensorError, RuntimeError) as error:
        sys.exit(f"{weights} does not hold ResNet-18's weights: {str(error)[:200]}")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        address = options.server or stack.enter_context(LocalServer()).address
        db = stack.enter_context(hotrows.connect(address, timeout=60))
        path = export(network, folder / "resnet18.onnx")
        chances = classify(db.load_model("resnet18", path, dtype=options.dtype), image)
    for best in chances.argsort()[::-1][:5]:
        print(f"{chances[best]:6.1%}  {classes[best]}")


if __name__ == "__main__":
    try:
        main()
    except (hotrows.Error, OSError) as error:
        sys.exit(f"{type(error).__name__}: {error}")
