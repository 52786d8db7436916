"""The scores, as `metrics.json` holds them. docs/datasets.md explains each key."""

from typing import Literal, NotRequired, TypedDict

RANKS = 1, 5, 10, 20
ScoreName = Literal["rank1", "rank5", "rank10", "rank20", "mAP", "mINP"]
SCORE_NAMES: tuple[ScoreName, ...] = "rank1", "rank5", "rank10", "rank20", "mAP", "mINP"


class Result(TypedDict):
    """One setting's scores, in percent, as means over its trials."""

    rank1: float
    rank5: float
    rank10: float
    rank20: float
    mAP: float
    mINP: float
    std: dict[ScoreName, float]
    draw: str
    trials: int
    queries: int
    skipped: int
    gallery: int
    cmc: list[float]


class ThresholdSummary(TypedDict):
    """The share of true matches that a search `keeps`, at that rate and in a gallery of that size."""

    false_alarms: float
    gallery: int
    keeps: float


class Metrics(TypedDict):
    """Each setting's result, and the conditions. Those of the model are None for a file of features."""

    results: dict[str, Result]
    dataset: str
    trial: int | None
    epoch: float | None
    flip: bool | None
    adapted_to: int | None
    rerank: bool
    thresholds: dict[str, ThresholdSummary | None]
    untrained: NotRequired[dict[str, Result]]
