"""`report.html`: one file with a run's curves, scores and pictures."""

import base64
import io
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mid_fast import ops
from mid_fast.data.layouts import Sample
from mid_fast.model.agent import Agent
from mid_fast.model.backends.eager import Eager
from mid_fast.model.saved import SavedModel
from mid_fast.reporting.sheet import picture_uri
from mid_fast.reporting.table import conditions, score_rows
from mid_fast.runtime.files import write_text
from mid_fast.runtime.run_folder import REPORT_FILE
from mid_fast.settings.config import SYNTHETIC
from mid_fast.settings.departures import departures
from mid_fast.settings.modality import MODALITIES, PAIR, PIXEL_MEAN, PIXEL_STD
from mid_fast.training.start import RunData

_EXAMPLES, _MATCHES = 6, 10
_CURVES = {
    "Network losses": ("identity_loss", "triplet_loss"),
    "Validation mAP (%)": ("validation_mAP",),
}
_AGENT_CURVES = {
    "Agent losses": ("actor_loss", "critic_loss"),
    "Reward, and share rewarded": ("reward", "rewarded"),
}


def write_report(
    run: Path,
    model: SavedModel,
    data: RunData,
    log: list[dict[str, Any]],
    metrics: dict[str, Any] | None,
    features: np.ndarray | None,
) -> None:
    template = Environment(loader=PackageLoader("mid_fast.training", "."), autoescape=True).get_template("report.html")
    page = template.render(
        name=run.resolve().name,
        synthetic=model.config.data == SYNTHETIC,
        settings=asdict(model.config),
        departures=departures(model.config),
        conditions=metrics and conditions(metrics),
        scores=metrics and score_rows(metrics),
        charts=_charts(log, metrics, model.config.mixup == "agent"),
        mixes=_mixes(model, data),
        rankings=None if features is None else _rankings(data, features),
    )
    write_text(run / REPORT_FILE, page, private=True)


def _chart(axis: str, lines: dict[str, Sequence[tuple[float, float]]]) -> str:
    figure = Figure((5, 3))
    axes = figure.add_axes((0.13, 0.15, 0.84, 0.82), xlabel=axis)
    for label, points in lines.items():
        axes.plot(*zip(*points, strict=True), marker="." if len(points) <= 30 else None, label=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.25)
    axes.legend(fontsize=8, ncols=1 + len(lines) // 7)
    figure.savefig(content := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(content.getvalue()).decode()}"


def _charts(log: list[dict[str, Any]], metrics: dict[str, Any] | None, agent: bool) -> dict[str, str]:
    charts = {}
    for title, keys in (_CURVES | _AGENT_CURVES if agent else _CURVES).items():
        lines = {key.replace("_", " "): [(line["epoch"], line[key]) for line in log if key in line] for key in keys}
        if all(lines.values()):
            charts[title] = _chart("epoch", {**lines})
    if agent:
        regions = range(len(log[0]["ratios"]))
        ratios = {f"region {g + 1}": [(line["epoch"], line["ratios"][g]) for line in log] for g in regions}
        charts["Visible share by region"] = _chart("epoch", {**ratios})
    if metrics:
        curves = {name: list(enumerate(result["cmc"], 1)) for name, result in metrics["results"].items()}
        charts["CMC (%)"] = _chart("rank", {**curves})
    return charts


@torch.no_grad()
def _mixes(model: SavedModel, data: RunData) -> list[dict[str, Any]]:
    """Training pairs, mixed evenly and, if there is one, by the agent."""
    first = {(sample.identity, sample.modality): sample.path for sample in reversed(data.train)}
    names = sorted({identity for identity, _ in first})
    names = names[:: max(len(names) // _EXAMPLES, 1)][:_EXAMPLES]
    pixels = np.stack(list(data.pixels([first[name, modality] for modality in MODALITIES for name in names])))
    pairs = torch.from_numpy(pixels).float()

    ratios = {"plain mixup": torch.full((len(names), 1), 0.5)}
    if model.config.mixup == "agent":
        backbone = model.network.backbone
        agent = Agent(backbone.state_channels, model.config).eval()
        agent.load_state_dict(model.part("agent"))
        images = ((pairs / 255 - torch.tensor(PIXEL_MEAN)) / torch.tensor(PIXEL_STD)).permute(0, 3, 1, 2)
        ratios["agent"] = agent.logits(agent.state(backbone.early(images, PAIR, Eager()), Eager())).sigmoid()
    columns = dict(zip(MODALITIES, np.split(pixels, 2), strict=True))
    for label, ratio in ratios.items():
        columns[label] = ops.regional_mix(pairs.permute(0, 3, 1, 2), ratio).permute(0, 2, 3, 1).round().byte().numpy()
    return [
        {"identity": name, "pictures": {label: picture_uri(images[row]) for label, images in columns.items()}}
        for row, name in enumerate(names)
    ]


def _rankings(data: RunData, features: np.ndarray) -> dict[str, Any]:
    """Evenly spaced queries of the first setting's first trial, under its camera rule."""
    assert data.protocol
    samples, setting, ids = data.protocol.samples, data.protocol.settings[0], data.protocol.identities()
    queries, gallery = setting.trials[0]

    def cell(sample: Sample) -> dict[str, str]:
        return {"path": sample.path, "picture": picture_uri(next(data.pixels([sample.path])))}

    rows = []
    for query in queries[:: max(len(queries) // _EXAMPLES, 1)][:_EXAMPLES]:
        kept = gallery
        if setting.cameras is not None:
            same_camera = setting.cameras[gallery] == setting.cameras[query]
            kept = gallery[~(same_camera & ((ids[gallery] == ids[query]) | setting.drop_whole_camera))]
        scores = features[kept] @ features[query]
        best = np.argsort(-scores, kind="stable")[:_MATCHES]
        matches = [cell(samples[kept[i]]) | {"score": scores[i], "hit": ids[kept[i]] == ids[query]} for i in best]
        rows.append(cell(samples[query]) | {"matches": matches})
    return {"setting": setting.name, "rows": rows}
