import ast
import re

from tests.helpers import ROOT

LEVELS = [
    {"__init__", "__main__"},
    {"train", "evaluate", "crop", "search", "index", "adapt", "export", "sweep", "metrics"},
    {"experiments"},
    {"training"},
    {"reporting"},
    {"gallery"},
    {"evaluation"},
    {"inference"},
    {"fused"},
    {"model"},
    {"data"},
    {"ops"},
    {"_native", "__version__"},
    {"settings"},
    {"runtime"},
]


def level(name):
    return next(index for index, names in enumerate(LEVELS) if name in names)


def test_imports_run_one_way():
    for path in (ROOT / "mid_fast").rglob("*.py"):
        home = path.relative_to(ROOT / "mid_fast").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("mid_fast"):
                for target in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    assert target == home or level(target) > level(home), path


def test_the_tests_and_the_benchmarks_do_not_import_each_other():
    for folder, others in ("tests", "benchmarks"), ("benchmarks", "tests"), ("support", "tests|benchmarks"):
        for path in (ROOT / folder).rglob("*.py"):
            assert not re.search(rf"^\s*(from|import) ({others})\b", path.read_text(encoding="utf-8"), re.MULTILINE), (
                path
            )
