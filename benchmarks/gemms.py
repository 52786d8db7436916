"""The arithmetic of each GEMM kernel, and the trips and loads of its main loops, from a launch's arguments."""

from math import ceil
from typing import NamedTuple


class Work(NamedTuple):
    flops: float
    trips: float  # of the main loops together, for the average program
    operands: tuple  # the buffers that those loops load, tile by tile
    detail: str
    rate: str = "16-bit"
    depth: int | None = None  # the products that a trip makes for each row of its tile, if not the tile's n × k
    loaded: int | None = None  # the elements that a trip loads, if not the tile's (m + n) × k


def _elements(buffer):
    return buffer.nbytes // buffer.dtype.itemsize


def _convolution(shape, outputs, trips, *operands):
    flops = 2 * _elements(outputs) * shape.S**2 * shape.CIN * shape.STACK
    return Work(flops, trips, operands, f"{shape.CIN}→{shape.COUT} {shape.S}×{shape.S}/{shape.STRIDE}")


def _sum_of_gemms(named, output, depths, *operands):
    trips = sum(ceil(depth / named["blocks"].K) for depth in depths)
    return Work(2 * _elements(output) * sum(depths), trips, operands, f"{depths}→{named['N']}")


def work_of(kind, named, grid):
    """None for a kernel that multiplies no matrices."""
    shape, step = named.get("shape"), named["blocks"].K if "blocks" in named else None
    trips_over_pixels = "share" in named and ceil(named["pixels"] / step) / grid[1]
    match kind:
        case "conv_forward":
            spans = shape.S if (shape.PAD, shape.STACK) == (0, 1) else shape.S**2 * shape.STACK
            span = shape.S**2 * shape.CIN * shape.STACK / spans
            return _convolution(shape, named["y"], spans * ceil(span / step), named["x"], named["filters"])
        case "conv_input_grad":
            trips = (shape.S / shape.STRIDE) ** 2 * ceil(shape.COUT / step)
            return _convolution(shape, named["grad"], trips, named["grad"], named["filters"])
        case "conv_filter_grad":
            return _convolution(shape, named["grad"], trips_over_pixels, named["grad"], named["x"])
        case "pixel_moments":
            flops, operands = 2 * _elements(named["left"]) * (named["N"] + 1), (named["left"], named["right"])
            depth = (named["blocks"].N + 16) * step
            return Work(flops, trips_over_pixels, operands, f"{named['M']}×{named['N']}", depth=depth)
        case "centre_with_moments":
            flops = 2 * _elements(named["result"].x) * named["C"]
            return Work(flops, trips_over_pixels, (named["x"].raw,), str(named["C"]), loaded=named["C"] * step)
        case "gram_join":
            terms = [term for term in (named["main"], named["shortcut"]) if term.filters]
            operands = [operand for term in terms for operand in term[:2]]
            return _sum_of_gemms(named, named["result"].out, [named["K"], named["SHORTCUT_K"]][: len(terms)], *operands)
        case "gram_input_grad":
            operands = map(named.get, ("grad", "x", "filters", "correction"))
            return _sum_of_gemms(named, named["out"], [named["N"], named["K"]], *operands)
        case "cross_block_forward":
            filters = named["main"].filters, named["shortcut"].filters, named["filters"]
            sides = named["NARROW"] + named["SHORTCUT"] * bool(filters[1]) + named["NEXT"]
            flops, columns = 2 * _elements(named["result"].out) * sides, named["blocks"].N
            work = Work(flops, ceil(named["WIDE"] / columns), filters, f"{named['WIDE']}→{named['NEXT']}")
            return work._replace(depth=columns * sides, loaded=columns * sides)
        case "cross_block_grad":
            sides = 2 * shape.COUT + named["NARROW"] + named["SHORTCUT"]
            flops = 2 * _elements(named["out"]) * (sides + 1)
            work = Work(flops, trips_over_pixels, (named["d_y"], named["x"], named["z"]), f"{shape.CIN}→{shape.COUT}")
            return work._replace(depth=(sides + 16) * step, loaded=sides * step)
        case "gram_norm":
            flops = 2 * _elements(named["out"].covariance) * named["CIN"]
            operands = named["weight"], named["moments"].products
            return Work(flops, ceil(named["CIN"] / step), operands, f"{named['CIN']}→{named['COUT']}", "tf32x3")
        case "fold_filters":
            return Work(2 * _elements(named["filters"]) * named["K"], 0, (), "", "float32")
        case "fold_filters_grad":
            return Work(4 * _elements(named["grad"]) * named["K"], 0, (), "", "float32")
    if step:
        raise ValueError(f"the count has no rule for the GEMM {kind}")
    return None
