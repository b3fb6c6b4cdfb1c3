"""The command line: `python -m pylla demo` and `python -m pylla bench`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from .bench import cli


def _demo(plot: Path) -> int:
    if not plot.parent.is_dir():
        raise ValueError(f"no folder {plot.parent} to save the plot in")
    from .demo import run

    run(plot)
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m pylla")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="calibrate a small network on handwritten digits")
    demo.add_argument("--plot", type=Path, default="pylla-demo.png", help="default: %(default)s")
    cli.add_arguments(commands.add_parser("bench", help="measure speed, memory and scaling"))
    args = parser.parse_args(arguments)
    try:
        return _demo(args.plot) if args.command == "demo" else cli.main(args)
    except ModuleNotFoundError as error:
        parser.error(f"{error}: install pylla with its demo extra, as in pip install '.[demo]'")
    except (ValueError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    raise SystemExit(main())
