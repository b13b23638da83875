"""Measure forward plus backward passes, and print Markdown tables. Needs Linux with glibc."""

from pathlib import Path

import torch

from benchmarks.beside import cases_of, rows_beside
from benchmarks.cases import CASES, hidden, linear
from benchmarks.command import choose, options, run
from benchmarks.measure import check_agreement
from benchmarks.report import plot


def main() -> None:
    parser = options("python -m benchmarks", __doc__, CASES)
    parser.add_argument("--plot", type=Path, help="image file to draw the comparison in")
    parser.add_argument("--beside", metavar="COMMIT", help="compare our times with that commit's")
    args = parser.parse_args()
    chosen = choose(parser, args, CASES)

    with torch.device(args.device):
        # Loading libraries and compiling the kernel would otherwise count towards the first case.
        check_agreement(linear([3, 4], 16))
        check_agreement(hidden([3, 4]))

    if args.beside:
        print("| work | contender | ms | ms then | ratio |\n| --- | --- | ---: | ---: | ---: |")
        with cases_of(args.beside) as earlier:
            for name in filter(earlier.__contains__, chosen):
                rows = rows_beside(chosen[name], earlier[name], args.rounds, args.device)
                print(*rows, sep="\n", flush=True)
        return

    results = run(chosen, args)
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
