"""Device memory: a `cuda:0` storage that points into a host storage, which it keeps alive."""

import torch
from torch import Tensor

DEVICE = torch.device("cuda", 0)


class Allocation:
    """Lives exactly as long as its device storage, so a weak reference to it tells whether that was freed."""

    in_use = peak = 0  # bytes, of all allocations

    def __init__(self, host):
        self.host, self.nbytes = host, host.nbytes()
        self.in_graph_pool = False  # allocated during a capture, and so kept by the graph
        Allocation.in_use += self.nbytes
        Allocation.peak = max(Allocation.peak, Allocation.in_use)

    def __del__(self):
        type(self).in_use -= self.nbytes


def allocation_of(tensor):
    return tensor.untyped_storage().allocation


def as_device(tensor):
    """A device tensor on the memory of the host `tensor`."""
    host = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, host.nbytes())
    storage.allocation = Allocation(host)
    layout = {"size": tensor.shape, "stride": tensor.stride(), "storage_offset": tensor.storage_offset()}
    metadata = {"dtype": tensor.dtype, "nbytes": host.nbytes(), **layout}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(metadata, storage)


def as_host(tensor):
    """A host tensor on the memory of the device `tensor`."""
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(allocation_of(tensor).host, tensor.storage_offset(), tensor.shape, tensor.stride())


def pin_memory(tensor):
    pinned = tensor.clone()
    pinned.untyped_storage().pinned = True
    return pinned


def is_pinned(tensor):
    return getattr(tensor.untyped_storage(), "pinned", False)


def map_tensors(function, value):
    """As torch's `tree_map_only`, at a tenth of the cost, which every op pays several times."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return {key: map_tensors(function, item) for key, item in value.items()} if isinstance(value, dict) else value


def tensors_in(value):
    found = []
    map_tensors(found.append, value)
    return found
