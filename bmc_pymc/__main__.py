"""The command line, `python -m bmc_pymc`, which runs the demo or one of the studies."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from bmc_pymc.studies import aleatory, demo
from bmc_pymc.studies.tantalum import repeats, study

_STUDIES = {"demo": demo, "aleatory": aleatory, "tantalum": study, "tantalum-repeats": repeats}


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m bmc_pymc")
    commands = parser.add_subparsers(dest="study", title="studies (the default is demo)")
    for name, module in _STUDIES.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        default_output = Path(f"{name}.{'csv' if module is repeats else 'html'}")
        command.add_argument(
            "--output",
            type=Path,
            default=default_output,
            dest="output_path",
            metavar="OUTPUT",
            help="output file (default: %(default)s)",
        )
        command.add_argument(
            "--seed", type=int, default=1, dest="random_seed", help="random seed (default: 1)"
        )
        if module in (study, repeats):
            command.add_argument(
                "--store", type=Path, help="directory that caches finished work for a later run"
            )
        if module is study:
            command.add_argument(
                "--quick", action="store_true", help="use 3 shots, 160 runs each, and 3 fits"
            )
            command.add_argument(
                "--no-missing-physics",
                action="store_false",
                dest="missing_physics",
                help="generate the data without material strength, so that the simulator is exact",
            )
        if module is repeats:
            command.add_argument(
                "--campaigns",
                type=int,
                default=repeats.DEFAULT_CAMPAIGN_COUNT,
                dest="campaign_count",
                help="number of synthetic campaigns (default: %(default)s)",
            )
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the study that `arguments` name. They default to those of the process."""
    parser = _build_parser()
    argv = list(sys.argv[1:] if arguments is None else arguments)
    if not argv or (argv[0].startswith("-") and argv[0] not in ("-h", "--help")):
        argv.insert(0, "demo")
    options = vars(parser.parse_args(argv))
    if not options["output_path"].parent.is_dir():
        parser.error(f"the --output directory {options['output_path'].parent} does not exist")
    if options.get("store"):
        options["store"].mkdir(parents=True, exist_ok=True)
    _STUDIES[options.pop("study")].run_study(**options)


if __name__ == "__main__":
    main()
