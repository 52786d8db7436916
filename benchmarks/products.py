"""The arithmetic of each product kernel, and the trips of its main loops, from a launch's arguments."""

from math import ceil
from typing import NamedTuple


class Work(NamedTuple):
    flops: float
    trips: float  # of the main loops together, for the average program
    detail: str
    rate: str = "16-bit"
    depth: int | None = None  # the products that a trip makes for each row of its tile, if not the tile's n × k


def _elements(buffer):
    return buffer.nbytes // buffer.dtype.itemsize


def _convolution(shape, outputs, trips):
    depth = shape.S**2 * shape.CIN * shape.STACK
    return Work(2 * _elements(outputs) * depth, trips, f"{shape.CIN}→{shape.COUT} {shape.S}×{shape.S}/{shape.STRIDE}")


def work_of(kind, named, grid):
    """None for a kernel that multiplies no matrices."""
    shape, step = named.get("shape"), named["blocks"].K if "blocks" in named else None
    match kind:
        case "conv_forward":
            spans = shape.S if (shape.PAD, shape.STACK) == (0, 1) else shape.S**2 * shape.STACK
            span = shape.S**2 * shape.CIN * shape.STACK / spans
            return _convolution(shape, named["y"], spans * ceil(span / step))
        case "conv_input_grad":
            return _convolution(shape, named["grad"], (shape.S / shape.STRIDE) ** 2 * ceil(shape.COUT / step))
        case "conv_filter_grad":
            return _convolution(shape, named["grad"], ceil(named["pixels"] / step) / grid[1])
        case "pixel_moments":
            flops = 2 * _elements(named["left"]) * (named["N"] + 1)
            return Work(
                flops,
                ceil(named["pixels"] / step) / grid[1],
                f"{named['M']}×{named['N']}",
                depth=(named["blocks"].N + 16) * step,
            )
        case "gram_join":
            depths = [named["K"], *[named["SHORTCUT_K"]] * (named["shortcut"].filters is not None)]
            flops = 2 * _elements(named["result"].out) * sum(depths)
            return Work(flops, sum(ceil(depth / step) for depth in depths), f"{depths}→{named['N']}")
        case "gram_input_grad":
            depths = [named["N"], named["K"]]
            flops = 2 * _elements(named["out"]) * sum(depths)
            return Work(flops, sum(ceil(depth / step) for depth in depths), f"{depths}→{named['N']}")
        case "seam_forward":
            sides = named["NARROW"] + named["SHORTCUT"] * (named["shortcut"].filters is not None) + named["NEXT"]
            flops, columns = 2 * _elements(named["result"].out) * sides, named["blocks"].N
            return Work(flops, ceil(named["WIDE"] / columns), f"{named['WIDE']}→{named['NEXT']}", depth=columns * sides)
        case "seam_grad":
            sides, trips = 2 * shape.COUT + named["NARROW"], ceil(named["pixels"] / step) / grid[1]
            flops = 2 * _elements(named["out"]) * (sides + 1)
            return Work(flops, trips, f"{shape.CIN}→{shape.COUT}", depth=(sides + 16) * step)
        case "gram_norm":
            flops = 2 * _elements(named["out"].covariance) * named["CIN"]
            return Work(flops, ceil(named["CIN"] / step), f"{named['CIN']}→{named['COUT']}", "tf32x3")
        case "fold_filters":
            return Work(2 * _elements(named["filters"]) * named["K"], 0, "", "float32")
        case "fold_filters_grad":
            return Work(4 * _elements(named["grad"]) * named["K"], 0, "", "float32")
    if step:
        raise ValueError(f"the count has no rule for the product {kind}")
    return None
