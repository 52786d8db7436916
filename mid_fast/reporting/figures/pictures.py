"""Figures that show people: ranked results, activation maps and mixed images."""

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from mid_fast import ops
from mid_fast.model.agent import Agent
from mid_fast.model.eager import Eager
from mid_fast.model.network import normalised_images
from mid_fast.reporting.figures.subject import EXAMPLES, GREEN, PAGE_WIDTH, RED, Subject, evenly
from mid_fast.settings.modality import MODALITIES, PAIR

_MATCHES = 10


class Mosaic:
    """Pictures of one size on a page-wide grid, placed by column and row. A column may be a fraction, for a gap."""

    _GAP, _CAPTION = 0.08, 0.17  # of a picture's width; in inches

    def __init__(self, columns: float, rows: int, picture: np.ndarray) -> None:
        self._step = PAGE_WIDTH / columns
        self.width = self._step / (1 + self._GAP)
        self.height = self.width * picture.shape[0] / picture.shape[1]
        height = rows * (self.height + self._CAPTION) + self._CAPTION / 3
        self.figure = Figure((PAGE_WIDTH, height))
        self.axes = self.figure.add_axes((0, 0, 1, 1), xlim=(0, PAGE_WIDTH), ylim=(height, 0), autoscale_on=False)
        self.axes.set_axis_off()

    def place(self, column: float, row: int, picture: np.ndarray, caption: str) -> tuple[float, float]:
        """Returns the picture's left and top."""
        left = column * self._step + self._GAP / 2 * self.width
        top = row * (self.height + self._CAPTION) + self._CAPTION / 3
        self.axes.imshow(picture, extent=(left, left + self.width, top + self.height, top), aspect="auto")
        self.axes.text(left + self.width / 2, top + self.height + 0.03, caption, ha="center", va="top", fontsize=6.5)
        return left, top


def example_queries(subject: Subject) -> list[int]:
    """The samples whose results `ranking` shows: of the first setting's queries, some that have a match."""
    assert subject.protocol
    setting, ids = subject.protocol.settings[0], subject.protocol.identities()
    queries, gallery = setting.trials[0]
    tried = np.array(evenly(queries[np.isin(ids[queries], ids[gallery])].tolist(), 100 * EXAMPLES))
    valid = (setting.kept(ids, tried, gallery) & (ids[tried, None] == ids[gallery])).any(1)
    return evenly(tried[valid if valid.any() else ~valid].tolist(), EXAMPLES)


def ranking(subject: Subject) -> Figure:
    """Each row is a query and its nearest gallery images by cosine, under the setting's camera rule."""
    assert subject.protocol
    setting, ids = subject.protocol.settings[0], subject.protocol.identities()
    queries, gallery, mosaic = example_queries(subject), setting.trials[0].gallery, None
    for row, query in enumerate(queries):
        kept = gallery[setting.kept(ids, np.array([query]), gallery)[0]]
        cosines = subject.features[kept] @ subject.features[query]
        best = np.argsort(-cosines, kind="stable")[:_MATCHES]
        first, *nearest = subject.pictures([subject.samples[index] for index in (query, *kept[best])])
        mosaic = mosaic or Mosaic(_MATCHES + 1.4, len(queries), first)
        mosaic.place(0, row, first, "query")
        for rank, (index, picture) in enumerate(zip(best, nearest, strict=True), 1):
            word, colour, line = ("hit", GREEN, "-") if ids[kept[index]] == ids[query] else ("miss", RED, (0, (2, 1)))
            corner = mosaic.place(rank + 0.4, row, picture, f"{word} {cosines[index]:.2f}")
            frame = Rectangle(
                corner, mosaic.width, mosaic.height, fill=False, color=colour, linestyle=line, linewidth=1.8
            )
            mosaic.axes.add_patch(frame)
    assert mosaic
    return mosaic.figure


@torch.no_grad()
def activations(subject: Subject) -> Figure:
    """Each picture, and over it the sum of the squares of the backbone's last maps, scaled to its own range."""
    assert subject.model
    mosaic = Mosaic(2.25 * EXAMPLES - 0.25, len(MODALITIES), subject.pairs[0])
    for m, (modality, pictures) in enumerate(zip(MODALITIES, np.split(subject.pairs, 2), strict=True)):
        backbone, own, backend = subject.model.network_for(modality).backbone, slice(m, m + 1), Eager()
        maps = backbone.late(backbone.early(normalised_images(torch.from_numpy(pictures)), own, backend), own, backend)
        energy = F.interpolate(maps.relu().square().sum(1, keepdim=True), pictures.shape[1:3], mode="bilinear")[:, 0]
        for person, (picture, heat) in enumerate(zip(pictures, energy.numpy(), strict=True)):
            colours = colormaps["turbo"]((heat - heat.min()) / (np.ptp(heat) or 1))[..., :3]
            mosaic.place(2.25 * person, m, picture, modality)
            mosaic.place(2.25 * person + 1, m, 0.55 * colours + 0.45 * picture.mean(2, keepdims=True) / 255, "")
    return mosaic.figure


@torch.no_grad()
def mixup(subject: Subject) -> Figure:
    """Each pair and its mix, with each region's visible share beside it."""
    assert subject.model
    config, pairs, count = subject.model.config, torch.from_numpy(subject.pairs), len(subject.pairs) // 2
    ratios, label = torch.full((count, config.regions), config.fixed_ratio), "fixed"
    if config.mixup == "beta":
        draws = np.random.default_rng(0).beta(config.beta_alpha, config.beta_alpha, (count, 1))
        ratios, label = torch.from_numpy(draws).float(), "Beta"
    if config.mixup == "agent":
        backbone, backend = subject.model.network.backbone, Eager()
        with torch.random.fork_rng(devices=[]):
            agent = Agent(backbone.state_channels, config).eval()
        agent.load_state_dict(subject.model.part("agent"))
        state = agent.state(backbone.early(normalised_images(pairs), PAIR, backend), backend)
        ratios, label = agent.logits(state, backend).sigmoid(), "agent"
    mixed = (
        ops.images.mix_regions.reference(pairs.float().permute(0, 3, 1, 2), ratios).permute(0, 2, 3, 1).round().byte()
    )

    mosaic = Mosaic(3 * 3.8, -(-count // 3), subject.pairs[0])
    for person, shares in enumerate(ratios.tolist()):
        column, row = 3.8 * (person % 3), person // 3
        for m, modality in enumerate(MODALITIES):
            mosaic.place(column + m, row, subject.pairs[m * count + person], modality)
        left, top = mosaic.place(column + 2, row, mixed[person].numpy(), f"mixed: {label}")
        for region, share in enumerate(shares):
            middle = top + (region + 0.5) / len(shares) * mosaic.height
            size = min(6.5, 72 * mosaic.height / len(shares))
            mosaic.axes.text(left + mosaic.width + 0.03, middle, f"{share:.2f}", va="center", fontsize=size)
    return mosaic.figure
