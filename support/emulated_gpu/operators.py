"""Each of torch's CUDA kernels, replaced in the dispatcher by its CPU one, under a GPU's rules."""

import functools
import warnings

import torch
from torch import Tensor

from support.emulated_gpu import streams
from support.emulated_gpu.memory import as_device, is_pinned, map_tensors, tensors_in
from support.emulated_gpu.streams import GPUFault

aten = torch.ops.aten

# The host needs a value from the device before these can return.
_SYNCHRONIZING = {
    *("_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "bincount"),
    *("_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors", "_linalg_svd", "_linalg_eigh"),
}
_COPIES = "copy_", "_to_copy"
_INDEXING = "index", "index_put", "index_put_", "_index_put_impl_"
_GEMMS = "mm", "bmm", "addmm", "mv", "dot"
# These launch nothing, though their schemas do not call them views.
_METADATA_ONLY = {
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"),
    *("is_pinned", "is_same_size", "_has_same_storage_numel"),
}
_libraries = []  # a library's kernels go when it does


def _as_cudnn(convolution):
    """Sums 16-bit operands in float32, and rounds float32 ones to TF32 where a GPU would."""

    def to_tf32(x):
        return ((x.view(torch.int32) + (1 << 12)) & -(1 << 13)).view(x.dtype) if x.dim() == 4 else x

    def run(*args):
        dtype = args[0].dtype
        if any(tensor.dtype != dtype for tensor in tensors_in(args)):
            raise GPUFault("a convolution was given several dtypes")
        if dtype.itemsize == 2:
            return map_tensors(lambda x: x.to(dtype), convolution(*map_tensors(Tensor.float, args)))
        tf32 = torch.cuda.get_device_capability()[0] >= 8 and torch.backends.cudnn.conv.fp32_precision == "tf32"
        return convolution(*map_tensors(to_tf32, args) if tf32 and dtype == torch.float32 else args)

    return run


def _convolution_backward(grad, x, *rest):
    """For a strided 1×1 with fewer channels than a vector, oneDNN writes past its workspace."""
    with torch.backends.mkldnn.flags(enabled=x.shape[1] >= 16, allow_tf32=None, fp32_precision=None):
        return aten.convolution_backward.default(grad, x, *rest)


def _batch_norm(*args):
    return *aten.native_batch_norm(*args), torch.empty(0, dtype=torch.uint8)


def _batch_norm_backward(x, grad, weight, running_mean, running_variance, mean, inverse, eps, reserve):
    statistics = running_mean, running_variance, mean, inverse
    return aten.native_batch_norm_backward(grad, x, weight, *statistics, True, eps, [True] * 3)


# Where the CPU has no kernel, or one that computes differently.
_SUBSTITUTES = {
    "convolution": _as_cudnn(aten.convolution.default),
    "convolution_backward": _as_cudnn(_convolution_backward),
    "cudnn_batch_norm": _batch_norm,
    "cudnn_batch_norm_backward": _batch_norm_backward,
    "mm.dtype": lambda first, second, dtype: (first.float() @ second.float()).to(dtype),
    "record_stream": lambda tensor, stream: None,
}


def _layout(tensor):
    return tensor.dtype, tuple(step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)


def _check_devices(op, name, args, kwargs, to_host):
    on_the_host = [tensor for tensor in tensors_in((args, kwargs)) if not tensor.is_cuda]
    if name in _COPIES:
        non_blocking = kwargs.get("non_blocking") or (len(args) > 2 and args[2])
        if (on_the_host or to_host) and not (non_blocking and all(map(is_pinned, on_the_host))):
            streams.synchronize(f"{name}, blocking or with pageable memory,")
    elif name in _INDEXING and args[0].is_cuda:
        if any(index.dtype == torch.bool or not index.is_cuda for index in tensors_in(args[1])):
            streams.synchronize(f"{name} by a mask or by the host's indices")
        if len(args) > 2 and not args[2].is_cuda and args[2].dim():
            raise GPUFault(f"{name} was given values on the host")
    elif on_the_host:  # only a scalar may be there, and only to be read
        written = op._schema.is_mutable and not all(tensor.is_cuda for tensor in tensors_in(args[0]))
        if written or any(tensor.dim() for tensor in on_the_host):
            raise GPUFault(f"{op}: expected all tensors to be on the same device, but found cuda:0 and cpu")


def _check_arguments(op, name, args, kwargs):
    if name in _SYNCHRONIZING or (op is aten.repeat_interleave.Tensor and not kwargs.get("output_size")):
        streams.synchronize(name)
    if name in _GEMMS and not args[0].is_floating_point():
        raise GPUFault(f"{name} is not implemented for {args[0].dtype} on CUDA")
    if name.startswith("_fused_"):  # an optimiser, whose kernel walks all of a parameter's tensors with one index
        for parameter, *others in zip(*(arg for arg in args[:4] if isinstance(arg, list) and arg), strict=True):
            if any(_layout(other) != _layout(parameter) for other in others):
                raise GPUFault(f"{name}: a parameter, its gradient and its state must have one dtype and layout")


def _cuda_kernel(op, name, run):
    takes_device = any(argument.name == "device" for argument in op._schema.arguments)

    def kernel(*args, **kwargs):
        to_host = takes_device and kwargs.get("device") is not None and kwargs["device"].type == "cpu"
        _check_devices(op, name, args, kwargs, to_host)
        _check_arguments(op, name, args, kwargs)
        given = {}

        def centred(tensor):
            if not tensor.is_cuda:  # a graph keeps a scalar's value, and only the address of pinned memory
                return tensor.clone() if streams.state.capturing and not is_pinned(tensor) else tensor
            given[id(view := streams.operand(tensor))] = tensor
            return view

        def lifted(view):
            if (tensor := given.get(id(view))) is None:
                return view if to_host or name == "copy_" else streams.result(view)
            if (tensor.shape, tensor.stride()) != (view.shape, view.stride()):  # it was resized
                tensor.data = as_device(view)
            return tensor

        def again():
            for kept, fresh in zip(tensors_in(out), tensors_in(run(*args, **kwargs)), strict=True):
                if kept is not fresh:
                    kept.copy_(fresh)

        args, kwargs = map_tensors(centred, (args, kwargs | ({"device": torch.device("cpu")} if takes_device else {})))
        out = run(*args, **kwargs)
        if "empty" in name:
            out.untyped_storage().fill_(255)  # NaN in every float, so that reading it before writing shows
        else:
            streams.launch(again if streams.state.capturing else lambda: None, name)
        return map_tensors(lifted, out)

    return kernel


def _launching_ops():
    """Those of aten's ops that reach a CUDA kernel of their own."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    keys = "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, full_name = qualified.partition("::")
        name, _, overload = full_name.partition(".")
        if namespace != "aten" or name in _METADATA_ONLY or has(qualified, "CompositeImplicitAutograd"):
            continue
        if not any(has(qualified, key) for key in keys):
            continue
        op = getattr(getattr(aten, name), overload or "default", None)
        if op and not op.is_view and (torch.Tag.inplace_view not in op.tags or name == "resize_"):
            yield op, name, _SUBSTITUTES.get(full_name, op)


def _deepcopy(tensor, memo, original=Tensor.__deepcopy__):
    """torch's own would ask the CUDA allocator for a storage."""
    if not tensor.is_cuda:
        return original(tensor, memo)
    return memo.setdefault(id(tensor), tensor.detach().clone().requires_grad_(tensor.requires_grad))


def _kept_on_the_host(function, **fixed):
    return lambda *args, **options: function(*map_tensors(Tensor.cpu, args), **options | fixed)


def on_host(function):
    """Makes a launch of a compiled extension's `function`, which writes into the tensors that it is given.

    Device tensors reach it as host tensors, so its CPU kernel stands in for its CUDA one.
    """

    @functools.wraps(function)
    def call(*args):
        if not any(tensor.is_cuda for tensor in tensors_in(args)):
            return function(*args)
        if not all(tensor.is_cuda for tensor in tensors_in(args)):
            raise GPUFault(f"{function.__name__} was given tensors on the host and on the device")
        return streams.launch(functools.partial(function, *map_tensors(streams.operand, args)), function.__name__)

    return call


def install():
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings(action="ignore"):  # about overriding each kernel
        for op, name, run in _launching_ops():
            library.impl(op, _cuda_kernel(op, name, run), "CUDA")
    Tensor.__deepcopy__ = _deepcopy
    # A sparse tensor has no single storage to wrap.
    torch.sparse_csr_tensor = _kept_on_the_host(torch.sparse_csr_tensor, device="cpu")
    torch.sparse.sampled_addmm = _kept_on_the_host(torch.sparse.sampled_addmm)
