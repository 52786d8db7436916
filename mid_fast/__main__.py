"""`mid-fast COMMAND ...` is `python -m mid_fast.COMMAND ...`. With no command, it lists them."""

import sys
from importlib import import_module

from mid_fast import __version__
from mid_fast.runtime import cli

COMMANDS = "train", "evaluate", "sweep", "crop", "index", "search", "adapt", "export"


def main() -> None:
    """Runs the command that the first argument names."""
    match sys.argv[1:]:
        case [name, *arguments] if name in COMMANDS:
            cli.run(lambda: import_module(f"mid_fast.{name}").main(arguments))
        case ["--version"]:
            print(f"mid_fast {__version__}")
        case [] | ["-h" | "--help"]:
            print("mid_fast finds, in daylight footage, someone an infrared camera saw at night.")
            print("Each command has --help. `mid-fast train` is short for `python -m mid_fast.train`, and so on.\n")
            for name in COMMANDS:
                summary = str(import_module(f"mid_fast.{name}").__doc__).split(". ")[0].rstrip(".")
                print(f"python -m mid_fast.{name:<9} {summary}.")
        case [name, *_]:
            sys.exit(f"error: there is no command {name}; choose from {', '.join(COMMANDS)}")


if __name__ == "__main__":
    main()
