"""Scores as text."""

from typing import Any

from tabulate import tabulate

_SHOWN = "rank1", "rank5", "rank10", "rank20", "mAP", "mINP"


def conditions(metrics: dict[str, Any]) -> str:
    switch = {True: "on", False: "off", None: "unknown"}
    epoch = "unknown" if metrics["epoch"] is None else f"{metrics['epoch']:g}"
    return f"epoch {epoch}, flip {switch[metrics['flip']]}, re-ranking {switch[metrics['rerank']]}"


def score_rows(metrics: dict[str, Any]) -> list[dict[str, str]]:
    return [
        {
            "setting": name,
            "draw": result["draw"],
            **{m: f"{result[m]:.2f}" + (f" ±{result['std'][m]:.2f}" if result["trials"] > 1 else "") for m in _SHOWN},
            **{count: str(result[count]) for count in ("queries", "skipped", "gallery")},
            "min-score": "" if result["min_score"] is None else f"{result['min_score']:.4f}",
        }
        for name, result in metrics["results"].items()
    ]


def score_table(metrics: dict[str, Any]) -> str:
    return (
        f"Scores in percent; {conditions(metrics)}.\n"
        f"{tabulate(score_rows(metrics), 'keys', disable_numparse=True)}\n"
        "min-score: the cosine that 1% of queries would reach in a gallery of this size with their person absent."
    )
