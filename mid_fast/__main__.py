"""`python -m mid_fast` lists the commands."""

from importlib import import_module

COMMANDS = "train", "evaluate", "sweep", "crop", "index", "search", "adapt", "export"


def main() -> None:
    """Prints each command with the first sentence of its description."""
    print("mid_fast finds, in daylight footage, someone an infrared camera saw at night. Each command has --help.\n")
    for name in COMMANDS:
        print(
            f"python -m mid_fast.{name:<9} {str(import_module(f'mid_fast.{name}').__doc__).split('. ')[0].rstrip('.')}."
        )


if __name__ == "__main__":
    main()
