"""`decompose` on CNNs of any make."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from mid_fast import MACDConv2d, UserError, decompose, use_modality
from mid_fast.model.decomposition import plain_copy
from mid_fast.ops import macd_conv2d_reference
from tests.helpers import assert_close


class Standardised(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight - self.weight.mean((1, 2, 3), keepdim=True), self.bias)


class Awkward(nn.Module):
    """Every kind of 2-D convolution, one used twice, and a `view` that needs the usual layout."""

    def __init__(self):
        super().__init__()
        twice = nn.Conv2d(8, 8, 3, padding="same", dilation=2, padding_mode="reflect")
        self.layers = nn.Sequential(
            nn.Conv2d(3, 8, 4, 2),
            nn.BatchNorm2d(8),
            nn.Conv2d(8, 8, 5, (2, 1), 2, groups=8, bias=False),
            twice,
            nn.Tanh(),
            twice,
            nn.Conv2d(8, 8, 1),
            nn.Conv2d(8, 6, (1, 7), padding=(0, 3), groups=2),
            Standardised(6, 4, 3),
        )

    def forward(self, x):
        return self.layers(x).view(len(x), self.layers[-1].out_channels, -1).view(len(x), -1)


def with_modalities_apart(model):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter += 0.1 * torch.randn_like(parameter) * ("bases" in name or "norms" in name)
    return model


@pytest.mark.parametrize("modalities", [1, 2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_outputs_and_input_gradients_stay_the_same(modalities, dtype, device):
    model, x = Awkward().to(device, dtype), torch.randn(6, 3, 24, 14).to(device, dtype).requires_grad_()
    before = model(x)
    assert decompose(model, modalities) is model is decompose(model, modalities)
    assert [isinstance(layer, MACDConv2d) for layer in model.layers] == [1, 0, 1, 1, 0, 1, 0, 1, 1]
    assert model.layers[3] is model.layers[5] and model.layers[2].bases.shape == (modalities, 25, 5, 5)
    after = copy.deepcopy(model)(x)
    torch.testing.assert_close(after, before)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), x) for y in (after, before)), rtol=1e-4, atol=1e-5
    )


def test_each_modality_has_the_filter_of_eq_5():
    layer = with_modalities_apart(decompose(nn.Conv2d(4, 6, (3, 2), groups=2).double(), num_bases=4))
    x = torch.randn(2, 4, 5, 5, dtype=torch.float64)
    for m in range(2):
        weight = sum(layer.coeff[k].T[:, :, None, None] * layer.bases[m, k] for k in range(4))
        torch.testing.assert_close(layer(x)[m], nn.functional.conv2d(x[m], weight, layer.bias, groups=2))


@pytest.mark.parametrize("own_norms", [False, True])
def test_one_modality_runs_alone_and_trains_its_own_bases(own_norms):
    model = with_modalities_apart(decompose(Awkward().eval(), own_norms=own_norms))
    x = torch.randn(3, 3, 24, 14)
    both = model(x.repeat(2, 1, 1, 1))
    assert (both[:3] - both[3:]).abs().max() > 1e-2
    with use_modality(model, "infrared"):
        (night := model(x)).sum().backward()
    torch.testing.assert_close(night, both[3:])
    torch.testing.assert_close(plain_copy(model, 1)(x), night)
    assert model.layers[0].bases.grad.flatten(1).any(1).tolist() == [False, True]
    with pytest.raises(UserError, match=r"does not split into 2.*use_modality"):
        model(x)
    with pytest.raises(UserError, match="no modality 2"), use_modality(model, 2):
        pass


def test_it_compiles_and_works_under_autocast():
    model, x = decompose(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3, groups=4))), torch.randn(2, 3, 8, 8)
    with torch.autocast("cpu"):
        actual = torch.compile(with_modalities_apart(model), fullgraph=True, backend="aot_eager")(x)
    assert actual.dtype == torch.bfloat16
    torch.testing.assert_close(actual.float(), model(x), rtol=0, atol=0.03)


def test_frozen_weights_stay_frozen_and_a_refusal_changes_nothing():
    assert not any(p.requires_grad for p in decompose(nn.Conv2d(3, 4, 3).requires_grad_(False)).parameters())
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 3)))
    with pytest.raises(UserError, match="parametrisation"):
        decompose(model)
    assert type(model[0]) is nn.Conv2d and model[0].weight.shape == (4, 3, 3, 3)


class OpNames(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen += [op.overloadpacket.__name__] * (op.namespace == "mid_fast")
        return op(*args, **(kwargs or {}))


def small_cnn():
    return nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1, bias=False), nn.ReLU(inplace=True), nn.Conv2d(4, 4, (1, 3), groups=2))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_an_ordinary_convolution_becomes_the_op_and_keeps_its_inputs_layout(layout, kernel_device):
    model = with_modalities_apart(decompose(small_cnn())).to(kernel_device)
    x = torch.randn(4, 3, 9, 9).to(kernel_device, memory_format=layout)
    with OpNames() as ops:
        y = model(x)
    assert ops.seen == ["macd_conv2d", "fold_filters"] and y.is_contiguous(memory_format=layout)
    y.square().sum().backward()

    reference = copy.deepcopy(model).cpu().double()
    first, second = reference[0], reference[2]
    maps = macd_conv2d_reference(x.cpu().double(), first.bases, first.coeff, 2, 1).relu().chunk(2)
    weights = torch.einsum("mkyx,kio->moiyx", second.bases, second.coeff)
    expected = torch.cat([nn.functional.conv2d(maps[m], weights[m], second.bias, groups=2) for m in range(2)])
    gradients = torch.autograd.grad(expected.square().sum(), list(reference.parameters()))
    assert_close([y, *(p.grad for p in model.parameters())], [expected, *gradients], 1e-5)


def test_an_exported_network_has_no_op_of_ours():
    model, x = with_modalities_apart(decompose(small_cnn().eval())), torch.randn(2, 3, 9, 9)
    exported = torch.export.export(model, (x,))
    assert "ops.mid_fast" not in exported.graph_module.code
    torch.testing.assert_close(exported.module()(x), model(x))
