"""A user's function from images to features, as an encoder that can be scored."""

import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import batched
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mid_fast import ops
from mid_fast.data.batches import staged
from mid_fast.runtime.errors import UserError

FeatureFunction = Callable[[Tensor, str], Any]


class FunctionEncoder:
    """Gives `function` batches that are normalised by `norm`, on its device. Use it inside `evaluating`."""

    def __init__(self, function: FeatureFunction, norm: Tensor, batch_size: int) -> None:
        self.device, self.batch_size, self.dimensions = norm.device, batch_size, 0
        self._function, self._norm = function, norm

    @contextmanager
    def evaluating(self, examples: dict[str, list[np.ndarray]]) -> Iterator[None]:
        """Inside, each module that the function calls on the `examples` of each modality is in eval mode.

        A batch norm that was left in training mode would score wrongly, and would learn from the test images.
        """
        training: list[nn.Module] = []
        thread = threading.current_thread()

        def switch(module: nn.Module, _: object = None) -> None:
            if threading.current_thread() is thread and (found := [m for m in module.modules() if m.training]):
                training.extend(found)
                module.eval()

        try:
            with ExitStack() as held:
                if "torch._dynamo" in sys.modules:  # the function may be compiled, and the hook must not be
                    held.enter_context(torch.compiler.set_stance("force_eager"))
                    held.enter_context(warnings.catch_warnings())
                    warnings.filterwarnings("ignore", ".*global hooks")
                held.enter_context(nn.modules.module.register_module_forward_pre_hook(switch))
                if isinstance(owner := getattr(self._function, "__self__", None), nn.Module):  # a method has no hook
                    switch(owner)
                for modality, pixels in examples.items():
                    self.encode_pixels(pixels, modality)
            yield
        finally:
            for module in training:
                module.training = True

    @torch.no_grad()
    def encode_pixels(self, pixels: Iterable[np.ndarray], modality: str) -> np.ndarray:
        """(n, dimensions) float32 at unit length. It waits for the device only once, at the end."""
        parts = [self._features(np.stack(batch), modality) for batch in batched(pixels, self.batch_size)]
        features = torch.cat(parts).cpu().numpy()
        if bad := np.count_nonzero(~(np.einsum("nd,nd->n", features, features) > 0.5)):
            raise UserError(f"the function's features of {bad} {modality} images are all zero, or not finite")
        return features

    def _features(self, pixels: np.ndarray, modality: str) -> Tensor:
        count, device = len(pixels), self.device
        unchanged = (
            torch.arange(count, device=device),
            torch.zeros(count, 7, dtype=torch.int32, device=device),
            torch.eye(3, 4, dtype=torch.float32, device=device).repeat(count, 1, 1),
        )
        images = ops.augment(
            staged(pixels, device).to(device, non_blocking=True), *unchanged, self._norm, torch.float32
        )
        features = self._function(images, modality)
        shape = tuple(features.shape) if isinstance(features, Tensor | np.ndarray) else None
        if not shape or len(shape) != 2 or shape[0] != count or shape[1] != (self.dimensions or shape[1]):
            wanted, got = f"({count}, {self.dimensions or 'D'})", shape or f"a {type(features).__name__}"
            raise UserError(
                f"for {count} {modality} images the function must return features of shape {wanted}, not {got}"
            )
        self.dimensions = shape[1]
        return F.normalize(torch.as_tensor(features).float(), eps=torch.finfo(torch.float32).tiny)
