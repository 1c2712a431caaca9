"""A small pix2pix (Isola, Zhu, Zhou and Efros, 2017): a U-Net and a patch discriminator."""

from __future__ import annotations

import itertools

import torch
from torch import nn

WIDTHS = (16, 32, 64, 128, 128)


def down(inputs: int, outputs: int, normalise: bool = True) -> nn.Module:
    norm = nn.BatchNorm2d(outputs) if normalise else nn.Identity()
    return nn.Sequential(nn.Conv2d(inputs, outputs, 4, 2, 1), norm, nn.LeakyReLU(0.2))


def up(inputs: int, outputs: int) -> nn.Module:
    grow = nn.ConvTranspose2d(inputs, outputs, 4, 2, 1)
    return nn.Sequential(grow, nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    """Input image to output image. The sides must be multiples of 32."""

    def __init__(self) -> None:
        super().__init__()
        steps = list(itertools.pairwise(WIDTHS))
        self.downs = nn.ModuleList([down(3, WIDTHS[0], False), *(down(a, b) for a, b in steps)])
        self.bottom = up(WIDTHS[-1], WIDTHS[-2])
        self.ups = nn.ModuleList(up(2 * b, a) for a, b in reversed(steps[:-1]))
        self.ups.append(nn.Sequential(nn.ConvTranspose2d(2 * WIDTHS[0], 3, 4, 2, 1), nn.Tanh()))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for layer in self.downs:
            skips.append(x := layer(x))
        x = self.bottom(skips.pop())
        for layer in self.ups:
            x = layer(torch.cat([x, skips.pop()], dim=1))
        return x


class PatchDiscriminator(nn.Module):
    """One score for each patch of a pair: is the second image the real target of the first?"""

    def __init__(self) -> None:
        super().__init__()
        layers = down(6, 16, False), down(16, 32, False), down(32, 64, False)
        self.layers = nn.Sequential(*layers, nn.Conv2d(64, 1, 3, 1, 1))

    def forward(self, source: torch.Tensor, image: torch.Tensor) -> torch.Tensor:
        return self.layers(torch.cat([source, image], dim=1))
