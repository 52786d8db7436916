"""Each table of the paper: a row's changes to the dataset's recipe, and the rank-1 and mAP printed for it."""

from typing import Any, NamedTuple

from mid_fast.settings.recipes import override_settings

PaperScores = dict[str, dict[str, tuple[float, float]]]  # layout's recipe → setting → (rank-1, mAP)


class Row(NamedTuple):
    """One row of a table: what it changes, and what the paper printed for it."""

    name: str  # of its runs' folder, so that tables share the runs they have in common
    label: str
    overrides: tuple[str, ...] = ()
    settings: dict[str, Any] | None = None
    paper: PaperScores | None = None
    recipe: str | None = None  # in place of the sweep's

    def changes(self) -> dict[str, Any]:
        """These outrank the user's settings, which would otherwise make two rows the same."""
        return override_settings(self.overrides) | (self.settings or {})


def _paper(regdb: tuple[float, float], sysu: tuple[float, float]) -> PaperScores:
    """The paper does not say which draw it used; the community's is the usual one."""
    return {"regdb": {"visible_to_infrared": regdb}, "sysu": {"community/all/single": sysu}}


_MID = _paper((87.45, 84.85), (60.27, 59.40))
_MID_IN_FULL = {
    "regdb": _MID["regdb"] | {"infrared_to_visible": (84.29, 81.41)},
    "sysu": _MID["sysu"] | {"community/indoor/single": (64.86, 70.12)},
}
_B_M = Row("baseline_mixup", "B+M", ("baseline_mixup",), paper=_paper((83.43, 79.13), (56.22, 57.12)))
_B_M_D = Row("baseline_mixup_decomposition", "B+M+D", ("baseline_mixup_decomposition",), paper=_MID)


def _regions(count: int, regdb: tuple[float, float], sysu: tuple[float, float]) -> Row:
    return Row(f"regions_{count}", f"G = {count}", (), {"regions": count}, _paper(regdb, sysu))


def _stages(count: int, regdb: tuple[float, float], sysu: tuple[float, float]) -> Row:
    return Row(f"n_d_{count}", f"n_d = {count}", _B_M_D.overrides, {"n_d": count}, _paper(regdb, sysu))


RECIPE_AS_GIVEN = Row("recipe", "as given")
TABLES = {
    1: [Row("recipe", "MID", paper=_MID_IN_FULL)],
    2: [Row("baseline", "B", ("baseline",), paper=_paper((76.34, 70.81), (49.46, 49.32))), _B_M, _B_M_D],
    3: [
        Row("mixup_fixed", "fixed", (), {"mixup": "fixed"}, _paper((83.96, 77.83), (50.43, 48.64))),
        Row("mixup_beta", "Beta", (), {"mixup": "beta"}, _paper((83.53, 78.04), (51.46, 50.09))),
        Row("recipe", "learned", paper=_MID),
    ],
    4: [
        _regions(1, (83.93, 79.04), (53.46, 52.09)),
        _regions(5, (86.22, 82.53), (58.22, 59.33)),
        Row("recipe", "G = 6", paper=_MID),
        _regions(7, (85.45, 81.79), (57.33, 56.27)),
    ],
    5: [
        _B_M._replace(label="n_d = 0"),
        _stages(1, (85.94, 82.69), (56.71, 58.45)),
        _stages(2, (86.71, 83.54), (57.52, 58.49)),
        _B_M_D._replace(label="n_d = 3"),
        _stages(4, (84.38, 82.27), (56.75, 57.25)),
        _stages(5, (82.58, 80.99), (54.51, 56.58)),
    ],
}
