"""A descriptor of several parts, and the metric that turns it into an embedding.

A *part* is `stage0` to `stage4` (stripes of that stage's maps), `edges`, or `head` (the paper's features). Each is
standardised for its modality, reduced, and scaled to a fixed length. The metric is then a low-rank change of the
identity matrix. All of it is plain tensor algebra, so it exports as it is. `training/metric.py` fits it.
"""

import torch
from torch import Tensor, nn

STRIPES = 8
EDGES, HEAD = "edges", "head"
_CENTRE = 0.25  # the deviation, in widths, of the columns' weights: a crop's sides show mostly background
_DIRECTIONS, _CELLS = 6, (16, 8)
_FLAT = 0.1  # the length below which a cell's histogram is not scaled up

Tensors = dict[str, Tensor]


def stage_name(number: int) -> str:
    """0 is the stem."""
    return f"stage{number}"


def _pooling(length: int, bins: int) -> Tensor:
    """(bins, length): the mean over each bin and half of each neighbour, so that a small shift changes little."""
    edges, middles = torch.arange(length + 1) / length, (torch.arange(bins)[:, None] + 0.5) / bins
    inside = edges.clamp(middles - 1 / bins, middles + 1 / bins).diff(dim=1)
    return inside / inside.sum(1, keepdim=True)


class Stripes(nn.Module):
    """(N, C, H, W) → (N, `STRIPES`, C): each stripe's root mean square, at unit length."""

    weights: Tensor

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        columns = (-(((torch.arange(width) + 0.5) / width - 0.5) ** 2) / (2 * _CENTRE**2)).softmax(0)
        self.register_buffer("weights", (_pooling(height, STRIPES)[:, :, None] * columns).flatten(1))

    def forward(self, maps: Tensor) -> Tensor:
        values = maps.permute(0, 2, 3, 1).flatten(1, 2).float()
        energy = self.weights @ (values * values)
        return (energy / (energy.sum(2, keepdim=True) + 1e-12)).sqrt()


class Edges(nn.Module):
    """(N, H, W, 3) pixels → (N, 1, C): a histogram of edge directions for each cell, which polarity does not change."""

    directions: Tensor
    rows: Tensor
    columns: Tensor

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        angles = torch.arange(_DIRECTIONS) * torch.pi / _DIRECTIONS
        self.register_buffer("directions", torch.stack([angles.cos(), angles.sin()])[..., None, None] / 6)
        self.register_buffer("rows", _pooling(height - 2, _CELLS[0]))
        self.register_buffer("columns", _pooling(width - 2, _CELLS[1]).T.contiguous())

    def forward(self, pixels: Tensor) -> Tensor:
        grey = (pixels[..., 0] + pixels[..., 1] + pixels[..., 2])[:, None]
        across, down = grey[..., 1:-1, 2:] - grey[..., 1:-1, :-2], grey[..., 2:, 1:-1] - grey[..., :-2, 1:-1]
        # An edge votes with its strength times cos⁴ of its angle to each direction.
        scale = (across * across + down * down + 1e-2).pow(-3 / 8) * 6 ** (3 / 4)
        along = (across * scale) * self.directions[0] + (down * scale) * self.directions[1]
        along = along * along
        cells = (self.rows @ (along * along) @ self.columns).sqrt()
        cells = cells - cells.mean(1, keepdim=True)
        return (cells / (torch.linalg.vector_norm(cells, dim=1, keepdim=True) + _FLAT)).flatten(1)[:, None]


class Part(nn.Module):
    """(N, S, C) → (N, S·K) of length `weight`. `mean` and `std` are one modality's, and `basis` is (C, K)."""

    mean: Tensor
    std: Tensor
    weight: Tensor
    basis: Tensor | None

    def __init__(self, mean: Tensor, std: Tensor, weight: Tensor, basis: Tensor | None = None) -> None:
        super().__init__()
        for name, tensor in {"mean": mean, "std": std, "weight": weight, "basis": basis}.items():
            self.register_buffer(name, tensor)

    def forward(self, pooled: Tensor) -> Tensor:
        values = (pooled - self.mean) / self.std
        values = (values if self.basis is None else values @ self.basis).flatten(1)
        return values * (self.weight / (torch.linalg.vector_norm(values, dim=1, keepdim=True) + 1e-6))


def part_names(tensors: Tensors) -> list[str]:
    """The parts that a descriptor's tensors describe, in the order in which they are joined."""
    return sorted(name.removesuffix(".mean") for name in tensors if name.endswith(".mean"))


class Descriptor(nn.Module):
    """From one modality's pooled parts to embeddings that are not yet of unit length.

    `tensors` holds `PART.mean` and `PART.std` with a row for each modality, `PART.weight`, perhaps `PART.basis`, and
    the metric's `down` and `up`.
    """

    down: Tensor | None
    up: Tensor | None

    def __init__(self, tensors: Tensors, modality: int) -> None:
        super().__init__()
        self.parts = nn.ModuleDict()
        for name in part_names(tensors):
            mean, std = (tensors[f"{name}.{statistic}"][modality].clone() for statistic in ("mean", "std"))
            self.parts[name] = Part(mean, std, tensors[f"{name}.weight"], tensors.get(f"{name}.basis"))
        for name in "down", "up":
            self.register_buffer(name, tensors.get(name))

    def forward(self, pooled: Tensors) -> Tensor:
        joined = torch.cat([part(pooled[name]) for name, part in self.parts.items()], 1)
        return joined if self.down is None or self.up is None else joined + self._change(joined, self.down, self.up)

    def _change(self, joined: Tensor, down: Tensor, up: Tensor) -> Tensor:
        return joined @ down @ up


def standardisation(pooled: Tensor) -> tuple[Tensor, Tensor]:
    """A part's mean and std over some images. The std has a floor, so that a nearly dead channel stays small."""
    std, mean = torch.std_mean(pooled, 0, correction=0)
    return mean, std + 0.1 * std.mean() + 1e-6
