"""Training from Python. The `train` command is a call of the same class."""

import logging
import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mid_fast.evaluation.results import Metrics
from mid_fast.runtime import cli
from mid_fast.runtime.errors import UserError, out_of_memory
from mid_fast.runtime.run_folder import claim, new_folder
from mid_fast.settings import recipes
from mid_fast.training.resolving import resolve
from mid_fast.training.resume import earlier_settings, refuse_other_settings

if TYPE_CHECKING:  # torch is imported late, so that a mistyped setting is refused at once
    import torch

    from mid_fast.training.extra_losses import Loss
    from mid_fast.training.logger import Callback

log = logging.getLogger("mid_fast")

PathLike = str | os.PathLike[str]

_TURN = threading.RLock()  # the random generators, the choice of kernels and the precision switches are the process's


class Trainer:
    """Trains a model, and scores it on the dataset's test people.

    Args:
        config: a recipe, an override or a YAML file, or a list of them. The default suits the dataset and the machine.
        out: the run's folder. The default is a new one under `runs/`, which `self.out` then names.
        resume: continue the run in `out`, with its own settings. It needs the same `losses`.
        losses: more losses for the network, by name. Each takes a `Batch` and returns a scalar. One that is a
            `torch.nn.Module` is trained in place, and its parameters and buffers are in the checkpoint.
        callbacks: each is called with every epoch's line of `log.jsonl`. An exception saves the run and stops it.
        **settings: any of docs/settings.md, such as `data`, `lr` or `backbone`.

    Raises:
        UserError: for an unknown or impossible setting.

    Example:
        def compact(batch):
            return 1e-3 * batch.features.square().mean()

        trainer = Trainer("small", data="campus", out="runs/compact", epochs=4, losses={"compact": compact})
        print(trainer.fit()["results"]["infrared_to_visible"]["mAP"])
    """

    def __init__(
        self,
        config: PathLike | Sequence[PathLike] | None = None,
        *,
        out: PathLike | None = None,
        resume: bool = False,
        losses: "Mapping[str, Loss] | None" = None,
        callbacks: "Sequence[Callback]" = (),
        **settings: Any,
    ) -> None:
        if not isinstance(losses, Mapping | None) or not all(map(callable, (losses or {}).values())):
            raise UserError('losses must map names to functions or modules, as in losses={"centre": centre}')
        if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
            raise UserError("callbacks must be a list of functions, as in callbacks=[print]")
        self.out = Path(out).expanduser() if out else None
        self.losses, self.callbacks, self._resume = dict(losses or {}), list(callbacks), resume

        configs = [os.fspath(name) for name in ([config] if isinstance(config, str | os.PathLike) else config or [])]
        before, configs = earlier_settings(self.out, configs, bool(settings)) if resume else (None, configs)
        self._recipe, self.config, self._origin = resolve(configs, recipes.typed(settings), before, self.losses)
        if self.out and before:
            refuse_other_settings(self.out, before, self.config)

    def fit(self) -> Metrics | None:
        """Trains to the last epoch. After an interruption, calling it again goes on from the checkpoint.

        Trainers in several threads of one process run one after another.

        Returns:
            The scores, as in `metrics.json`; None if the dataset has nobody to test on.

        Raises:
            UserError: for bad data, a run that diverges or does not fit in memory, or a folder that holds another run.
            KeyboardInterrupt: on Ctrl-C, once the run is saved.
        """
        with _TURN, ExitStack() as held:
            held.enter_context(cli.messages_on_stderr())
            if self.out and cli.is_first_process():
                held.callback(claim(self.out, self._resume).release)
            log.info("%s; learning rate %g.", self._origin, self.config.lr)

            from mid_fast.runtime import hardware, processes, torch_state
            from mid_fast.training.footprint import advice

            device = hardware.pick_device(self.config.device)
            held.enter_context(processes.joined(device))
            held.enter_context(torch_state.set_aside(device))
            held.enter_context(hardware.freed_memory_kept())
            if self.out is None:
                self.out = processes.on_first(lambda: new_folder(self._recipe))
                if cli.is_first_process():
                    held.callback(claim(self.out, self._resume).release)
            self._resume = True
            try:
                return self._train(self.out, device)
            except (MemoryError, RuntimeError) as error:
                if not (what := out_of_memory(error)):
                    raise
                images_on_gpu = device.type == "cuda" and self.config.store != "disk"
                other_way = ", or keep the images off it with --store disk" if images_on_gpu else ""
                raise UserError(f"{what}. {advice(self.config)}{other_way}") from None

    def _train(self, folder: Path, device: "torch.device") -> Metrics | None:
        from mid_fast.ops.autotune.dispatch import has_triton, use_kernels
        from mid_fast.training.footprint import refuse_too_large
        from mid_fast.training.logger import refuse_loss_names
        from mid_fast.training.loop import Loop
        from mid_fast.training.run import Run

        refuse_loss_names(self.losses)
        if self.config.kernels == "custom" and device.type == "cuda" and not has_triton(device):
            raise UserError("kernels custom needs Triton, which cannot run here; use --kernels auto")
        refuse_too_large(self.config, device)
        with use_kernels(self.config.kernels):
            run = Run(self.config, folder, device, self.losses)
            return Loop(run, self.losses).train(self.callbacks) if run.takes_steps else run.without_steps()
