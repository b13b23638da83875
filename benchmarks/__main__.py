"""Measure forward plus backward passes, and print Markdown tables. Needs Linux with glibc."""

from contextlib import nullcontext
from pathlib import Path

import torch

from benchmarks.beside import earlier_version
from benchmarks.cases import CASES
from benchmarks.command import choose, options, run
from benchmarks.contenders import HAS_PELICAN
from benchmarks.lineups import hidden, linear
from benchmarks.measure import check_agreement
from benchmarks.report import PEER_STYLES, plot
from benchmarks.zinc import zinc_cases


def main() -> None:
    parser = options("python -m benchmarks", __doc__, CASES | zinc_cases(Path()))
    option = parser.add_argument
    option("--plot", type=Path, help="image file to draw the comparison in")
    option("--beside", metavar="COMMIT", help="time that commit too, on its default back end")
    option("--root", type=Path, default="data", help="of ZINC/; without it, synthetic molecules")
    peers = [*PEER_STYLES, "peers"]
    option("--without", action="append", default=[], choices=peers, help="a peer to skip, or all")
    args = parser.parse_args()
    chosen = choose(parser, args, CASES | zinc_cases(args.root))
    if not HAS_PELICAN:
        print("pelican-lite is left out; it comes with the extra [bench]\n")

    with earlier_version(args.beside, args.root) if args.beside else nullcontext() as earlier:
        with torch.device(args.device):
            # Loading libraries and compiling kernels would otherwise count towards the first case.
            check_agreement(linear([3, 4], 16))
            check_agreement(hidden([3, 4]))
        results = run(chosen, args, earlier, args.without)
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
