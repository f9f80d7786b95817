"""The `mixmla` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from mixmla import __version__
from mixmla.bench import command, options


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line `argv` and returns its exit status."""
    parser = argparse.ArgumentParser(prog="mixmla", description="MLA decode attention.")
    parser.add_argument("--version", action="version", version=f"mixmla {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    bench = commands.add_parser(
        "bench",
        help="time mixmla beside its peers, and check every result",
        epilog=options.format_suite_help(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    options.add_arguments(bench)
    try:
        return command.run(parser.parse_args(argv))
    except options.UsageError as error:
        print(f"mixmla bench: error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
