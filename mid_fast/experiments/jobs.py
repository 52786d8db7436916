"""Runs trainings side by side, one to a GPU, and gathers their scores."""

import logging
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mid_fast.data.layouts import open_dataset
from mid_fast.experiments.tables import Row
from mid_fast.runtime.errors import UserError
from mid_fast.runtime.files import read_text, write_text
from mid_fast.runtime.run_folder import CONFIG_FILE, METRICS_FILE
from mid_fast.settings import recipes
from mid_fast.settings.config import SYNTHETIC, Config
from mid_fast.training.resume import refuse_other_settings

log = logging.getLogger(__name__)


_STAMP_FILE = "scored_on.txt"


def data_stamp(config: Config) -> str:
    """Changes with any file that the run reads, or with how it is decoded."""
    from mid_fast.data.store import files_stamp  # imports the decoders

    if config.data == SYNTHETIC:
        return SYNTHETIC
    dataset = open_dataset(Path(str(config.data)), config.trial)
    return files_stamp(f"{dataset.root}/{path}" for path in dataset.files())


class Job(NamedTuple):
    """One run of a sweep."""

    row: Row
    folder: Path
    config: Config
    data: str  # `data_stamp`, as the sweep began

    def finished(self) -> bool:
        """Refuses a folder that holds some other run, whose scores would pass for this one's."""
        if not (before := recipes.saved_config(self.folder / CONFIG_FILE)):
            return False
        refuse_other_settings(self.folder, before, self.config)
        # On any doubt the trainer resumes: it refuses other training images, and scores the test images again.
        stamp = self.folder / _STAMP_FILE
        same = replace(before, device=self.config.device) == self.config
        return same and (self.folder / METRICS_FILE).exists() and stamp.exists() and read_text(stamp) == self._stamp

    @property
    def _stamp(self) -> str:
        return f"{self.data} {self.config.epochs}\n"

    def mark_finished(self) -> None:
        """Notes which data it was scored on."""
        write_text(self.folder / _STAMP_FILE, self._stamp)

    def start(self, gpu: str | None) -> "subprocess.Popen[bytes]":
        """Starts it, or resumes it, as a process of its own on that GPU."""
        request = self.folder / "requested.yaml"
        write_text(request, recipes.to_yaml(self.config))
        command = [
            sys.executable,
            "-m",
            "mid_fast.train",
            "--config",
            str(request),
            "--out",
            str(self.folder),
            "--resume",
        ]
        environment = os.environ | ({} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu})
        with (self.folder / "output.txt").open("ab") as output:
            return subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=environment)


def run_jobs(jobs: list[Job], gpus: list[str]) -> None:
    """Finished runs are skipped and unfinished ones resumed. A failure does not stop the others."""
    waiting = [job for job in jobs if not job.finished()]
    log.info("%d runs, of which %d are finished already.", len(jobs), len(jobs) - len(waiting))
    free: list[str | None] = [*gpus] or [None]
    running: dict[subprocess.Popen[bytes], tuple[Job, str | None]] = {}
    failures = []
    try:
        while waiting or running:
            while waiting and free:
                job, gpu = waiting.pop(0), free.pop(0)
                log.info("Training %s%s", job.folder, "" if gpu is None else f" on GPU {gpu}")
                running[job.start(gpu)] = job, gpu
            time.sleep(0.1)
            for process in [process for process in running if process.poll() is not None]:
                job, gpu = running.pop(process)
                free.append(gpu)
                if process.returncode or not (job.folder / METRICS_FILE).exists():
                    last_words = (job.folder / "output.txt").read_text(errors="replace").strip().splitlines()[-1:]
                    failures.append(f"\n  {job.folder / 'output.txt'}: {''.join(last_words)}")
                else:
                    job.mark_finished()
    finally:
        for process in running:
            process.terminate()  # each saves a checkpoint and exits
        for process in running:
            process.wait()
    if failures:
        raise UserError(f"{len(failures)} of the runs gave no scores:{''.join(failures)}")
