"""The networks that torchvision and transformers lack. Only `export` imports this, for it needs torch."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def _conv(inputs: int, outputs: int, size: int = 1, stride: int = 1, act: type = nn.SiLU) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), act())


def _double_conv(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(_conv(inputs, outputs, 3, act=nn.ReLU), _conv(outputs, outputs, 3, act=nn.ReLU))


class UNet(nn.Module):
    """A U-Net with padded convs, four levels and two classes."""

    def __init__(self) -> None:
        super().__init__()
        widths = (32, 64, 128, 256)
        self.down = nn.ModuleList(_double_conv(a, b) for a, b in zip((3, *widths), widths, strict=False))
        self.bottom = _double_conv(widths[-1], 2 * widths[-1])
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[::-1])
        self.merge = nn.ModuleList(_double_conv(2 * width, width) for width in widths[::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


class C2f(nn.Module):
    """Splits the channels, runs one half through a chain of bottlenecks, and joins every stage."""

    def __init__(self, inputs: int, outputs: int, depth: int, residual: bool) -> None:
        super().__init__()
        half = outputs // 2
        self.residual = residual
        self.enter = _conv(inputs, outputs)
        self.chain = nn.ModuleList(
            nn.Sequential(_conv(half, half, 3), _conv(half, half, 3)) for _ in range(depth)
        )
        self.leave = _conv((2 + depth) * half, outputs)

    def forward(self, x: Tensor) -> Tensor:
        stages = list(self.enter(x).chunk(2, 1))
        for block in self.chain:
            stages.append(stages[-1] + block(stages[-1]) if self.residual else block(stages[-1]))
        return self.leave(torch.cat(stages, 1))


class SPPF(nn.Module):
    """Joins three successive 5x5 max pools."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.enter = _conv(width, width // 2)
        self.leave = _conv(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        stages = [self.enter(x)]
        for _ in range(3):
            stages.append(functional.max_pool2d(stages[-1], 5, 1, 2))
        return self.leave(torch.cat(stages, 1))


class Head(nn.Module):
    """Decodes one level into boxes (centre and size, as fractions of the image) and class scores."""

    BINS = 16
    CLASSES = 80

    def __init__(self, width: int) -> None:
        super().__init__()
        self.box, self.score = (
            nn.Sequential(_conv(width, n, 3), _conv(n, n, 3), nn.Conv2d(n, n, 1))
            for n in (4 * self.BINS, self.CLASSES)
        )
        # Distribution focal loss: each side's distance is the expected value of a histogram.
        self.expectation = nn.Conv2d(self.BINS, 1, 1, bias=False)
        self.expectation.weight.data = torch.arange(float(self.BINS)).view(1, self.BINS, 1, 1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        batch, _, height, width = x.shape
        histograms = self.box(x).view(batch, 4, self.BINS, -1).transpose(1, 2).softmax(1)
        before, after = self.expectation(histograms).view(batch, 4, -1).chunk(2, 1)
        rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        anchors = torch.stack([columns, rows]).view(1, 2, -1).float() + 0.5
        cells = (anchors.amax(2, keepdim=True) + 0.5).repeat(1, 2, 1)
        boxes = torch.cat([anchors + (after - before) / 2, before + after], 1) / cells
        return boxes, self.score(x).flatten(2).sigmoid()


class Yolo(nn.Module):
    """A detector with the widths and depths of YOLOv8n.

    Boxes and scores are separate outputs, so that large boxes cannot hide an error in the scores.
    """

    def __init__(self) -> None:
        super().__init__()
        self.stage3 = nn.Sequential(
            _conv(3, 16, 3, 2),
            _conv(16, 32, 3, 2),
            C2f(32, 32, 1, True),
            _conv(32, 64, 3, 2),
            C2f(64, 64, 2, True),
        )
        self.stage4 = nn.Sequential(_conv(64, 128, 3, 2), C2f(128, 128, 2, True))
        self.stage5 = nn.Sequential(_conv(128, 256, 3, 2), C2f(256, 256, 1, True), SPPF(256))
        self.upsample = nn.Upsample(scale_factor=2)
        self.top4, self.top3 = C2f(384, 128, 1, False), C2f(192, 64, 1, False)
        self.down3, self.down4 = _conv(64, 64, 3, 2), _conv(128, 128, 3, 2)
        self.bottom4, self.bottom5 = C2f(192, 128, 1, False), C2f(384, 256, 1, False)
        self.heads = nn.ModuleList(Head(width) for width in (64, 128, 256))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        p3 = self.stage3(x)
        p4 = self.stage4(p3)
        p5 = self.stage5(p4)
        p4 = self.top4(torch.cat([self.upsample(p5), p4], 1))
        p3 = self.top3(torch.cat([self.upsample(p4), p3], 1))
        p4 = self.bottom4(torch.cat([self.down3(p3), p4], 1))
        p5 = self.bottom5(torch.cat([self.down4(p4), p5], 1))
        boxes, scores = zip(*(head(p) for head, p in zip(self.heads, (p3, p4, p5), strict=True)), strict=True)
        return torch.cat(boxes, 2), torch.cat(scores, 2)


class _Mixer(nn.Module):
    """A pre-norm transformer layer with one projection for queries, keys and values."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.head_size = heads, width // heads
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norm(x)).reshape(x.shape[0], -1, 3, self.heads, self.head_size)
        query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind()
        shares = (query * self.head_size**-0.5 @ key.transpose(2, 3)).softmax(-1)
        x = x + self.project((shares @ value).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Recognizer(nn.Module):
    """Reads a line of text 48 pixels high: convs, attention over its columns, and each column's symbol."""

    def __init__(self) -> None:
        super().__init__()
        stages = [_conv(3, 16, 3, 2, nn.Hardswish)]
        for inputs, outputs, stride in ((16, 64, 1), (64, 128, (2, 1)), (128, 240, 2), (240, 480, (2, 1))):
            depthwise = nn.Conv2d(inputs, inputs, 3, stride, 1, groups=inputs)
            stages += [depthwise, nn.Hardswish(), _conv(inputs, outputs, act=nn.Hardswish)]
        self.backbone = nn.Sequential(*stages, nn.AvgPool2d((3, 2)))
        self.narrow, self.widen, self.merge = _conv(480, 120), _conv(120, 480), _conv(960, 120)
        self.mixers = nn.Sequential(_Mixer(120, 8), _Mixer(120, 8), nn.LayerNorm(120))
        self.head = nn.Linear(120, 97)

    def forward(self, x: Tensor) -> Tensor:
        x = self.backbone(x)
        mixed = self.mixers(self.narrow(x).flatten(2).transpose(1, 2)).transpose(1, 2).unsqueeze(2)
        x = self.merge(torch.cat([x, self.widen(mixed)], 1))
        return self.head(x.flatten(2).transpose(1, 2)).softmax(-1)
