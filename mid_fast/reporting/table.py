"""Scores as text."""

from typing import Any

from tabulate import tabulate

_SHOWN = "rank1", "rank5", "rank10", "rank20", "mAP", "mINP"


def conditions(metrics: dict[str, Any]) -> str:
    switch = {True: "on", False: "off", None: "unknown"}
    epoch = "unknown" if metrics["epoch"] is None else f"{metrics['epoch']:g}"
    adapted = f"; the model was adapted to {metrics['adapted_to']} of these images" if metrics.get("adapted_to") else ""
    return f"epoch {epoch}, flip {switch[metrics['flip']]}, re-ranking {switch[metrics['rerank']]}{adapted}"


def score_rows(metrics: dict[str, Any]) -> list[dict[str, str]]:
    return [
        {
            "setting": name,
            "draw": result["draw"],
            **{m: f"{result[m]:.2f}" + (f" ±{result['std'][m]:.2f}" if result["trials"] > 1 else "") for m in _SHOWN},
            **{count: str(result[count]) for count in ("queries", "skipped", "gallery")},
        }
        for name, result in metrics["results"].items()
    ]


def _threshold_line(pair: str, found: dict[str, Any] | None) -> str:
    if found is None:
        return f"{pair}: there is too little data for a search's threshold."
    return (
        f"{pair}: a search with --false-alarms {found['false_alarms']:g} keeps {found['keeps']:.0%} of true matches, "
        f"in a gallery of {found['gallery']}."
    )


def score_table(metrics: dict[str, Any]) -> str:
    table = tabulate(score_rows(metrics), "keys", disable_numparse=True)
    thresholds = (_threshold_line(*item) for item in metrics["thresholds"].items())
    return "\n".join([f"Scores in percent; {conditions(metrics)}.", table, *thresholds])


def before_and_after(metrics: dict[str, Any]) -> list[str]:
    """A line for each setting that was also scored before training."""
    lines = []
    for setting, before in metrics.get("untrained", {}).items():
        after = metrics["results"][setting]
        changes = ", ".join(
            f"{name} {before[name]:.2f} before training and {after[name]:.2f} after" for name in ("rank1", "mAP")
        )
        lines.append(f"{setting}: {changes}{'. Training made it worse.' * (after['mAP'] < before['mAP'])}")
    return lines
