"""filters[m] = Σ_k bases[m, k] ⊗ coeff[k], and the gradients of both factors, in true float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mid_fast.ops.kernel_lib.launching import launch

_PAIRS, _BASES = 64, 16  # a program's share of the (output, input) channel pairs, and of the bases


@triton.jit
def _offsets(
    m: tl.tensor, first_basis: tl.tensor, K: tl.constexpr, T: tl.constexpr, CIN: tl.constexpr, COUT: tl.constexpr,
    BT: tl.constexpr, BP: tl.constexpr, BK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Offsets and masks for blocks of the bases (k, tap), the coefficients (k, pair) and the filters (tap, pair)."""
    pair, k = tl.program_id(0) * BP + tl.arange(0, BP)[None, :], first_basis + tl.arange(0, BK)[:, None]
    out, source, real, tap = pair // CIN, pair % CIN, pair < CIN * COUT, tl.arange(0, BT)
    return (
        (m * K + k) * T + tap[None, :], (k < K) & (tap[None, :] < T),
        (k * CIN + source) * COUT + out, (k < K) & real,
        ((m * COUT + out) * T + tap[:, None]) * CIN + source, (tap[:, None] < T) & real,
    )  # fmt: skip


@triton.jit
def fold_filters_kernel(
    bases: tl.tensor, coeff: tl.tensor, filters: tl.tensor, K: tl.constexpr, T: tl.constexpr, CIN: tl.constexpr,
    COUT: tl.constexpr, BT: tl.constexpr, BP: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """filters[m, o, tap, i] = Σ_k bases[m, k, tap] · coeff[k, i, o]."""
    total = tl.zeros((BT, BP), tl.float32)
    for first in tl.static_range(0, K, BK):
        b, b_live, c, c_live, f, f_live = _offsets(tl.program_id(1), first, K, T, CIN, COUT, BT, BP, BK)
        block = tl.trans(tl.load(bases + b, b_live, 0.0).to(tl.float32))
        total = tl.dot(block, tl.load(coeff + c, c_live, 0.0).to(tl.float32), total, input_precision="ieee")
    tl.store(filters + f, total, f_live)


@triton.jit
def fold_filters_grad_kernel(
    grad: tl.tensor, bases: tl.tensor, coeff: tl.tensor, partials: tl.tensor, d_coeff: tl.tensor, M: tl.constexpr,
    K: tl.constexpr, T: tl.constexpr, CIN: tl.constexpr, COUT: tl.constexpr,
    BT: tl.constexpr, BP: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """d_coeff[k] = Σ_m bases[m, k] · grad[m], and this program's share of d_bases[m, k] = Σ coeff[k] ∘ grad[m]."""
    first = tl.program_id(1) * BK
    b, b_live, c, c_live, f, f_live = _offsets(0, first, K, T, CIN, COUT, BT, BP, BK)
    weights, total = tl.load(coeff + c, c_live, 0.0).to(tl.float32), tl.zeros((BK, BP), tl.float32)
    for m in range(M):
        g = tl.load(grad + m * COUT * T * CIN + f, f_live, 0.0)
        total = tl.dot(tl.load(bases + m * K * T + b, b_live, 0.0).to(tl.float32), g, total, input_precision="ieee")
        share = tl.dot(weights, tl.trans(g), input_precision="ieee")
        tl.store(partials + (tl.program_id(0) * M + m) * K * T + b, share, b_live)
    tl.store(d_coeff + c, total.to(d_coeff.dtype.element_ty), c_live)


def _plan(bases: Tensor, coeff: Tensor) -> tuple[int, dict[str, int]]:
    (count, cin, cout), taps = coeff.shape, bases[0, 0].numel()
    blocks = {"BT": max(triton.next_power_of_2(taps), 16), "BP": _PAIRS, "BK": _BASES, "num_warps": 8}
    return triton.cdiv(cin * cout, _PAIRS), {"K": count, "T": taps, "CIN": cin, "COUT": cout, **blocks}


def fold_filters(bases: Tensor, coeff: Tensor) -> Tensor:
    blocks, constants = _plan(bases, coeff)
    filters = bases.new_empty((len(bases), coeff.shape[2], *bases.shape[2:], coeff.shape[1]), dtype=torch.float32)
    launch(fold_filters_kernel, (blocks, len(bases)), bases.contiguous(), coeff.contiguous(), filters, **constants)
    return filters


def fold_filters_grad(grad: Tensor, bases: Tensor, coeff: Tensor) -> tuple[Tensor, Tensor]:
    blocks, constants = _plan(bases, coeff)
    partials, d_coeff = grad.new_empty(blocks, *bases.shape), coeff.new_empty(coeff.shape)
    args = grad.contiguous(), bases.contiguous(), coeff.contiguous(), partials, d_coeff
    launch(fold_filters_grad_kernel, (blocks, triton.cdiv(len(coeff), _BASES)), *args, M=len(bases), **constants)
    return partials.sum(0).to(bases.dtype), d_coeff
