"""Measure forward plus backward passes, and print Markdown tables. Needs Linux with glibc."""

import argparse
from pathlib import Path

import torch

from benchmarks.beside import cases_of, rows_beside
from benchmarks.cases import CASES, hidden, linear
from benchmarks.measure import check_agreement, measure
from benchmarks.report import Result, figure_rows, plot, target_row


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"names, or their starts: {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=7, help="turns of each contender (default 7)")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--device", default="cpu", help="such as cpu or cuda")
    parser.add_argument("--plot", type=Path, help="image file to draw the comparison in")
    parser.add_argument("--beside", metavar="COMMIT", help="compare our times with that commit's")
    args = parser.parse_args()
    for start in args.cases:
        if not any(name.startswith(start) for name in CASES):
            parser.error(f"no case starts with {start!r}; the cases are {', '.join(CASES)}")
    if min(args.rounds, args.threads) < 1:
        parser.error("need --rounds >= 1 and --threads >= 1")
    torch.set_num_threads(args.threads)

    with torch.device(args.device):
        # Loading libraries and compiling the kernel would otherwise count towards the first case.
        check_agreement(linear([3, 4], 16))
        check_agreement(hidden([3, 4]))

    print(f"torch {torch.__version__}, {args.device}, {args.threads} threads\n")
    chosen = {
        name: case for name, case in CASES.items() if name.startswith(tuple(args.cases) or "")
    }
    if args.beside:
        print("| work | contender | ms | ms then | ratio |\n| --- | --- | ---: | ---: | ---: |")
        with cases_of(args.beside) as earlier:
            for name in filter(earlier.__contains__, chosen):
                rows = rows_beside(chosen[name], earlier[name], args.rounds, args.device)
                print(*rows, sep="\n", flush=True)
        return

    print("| work | contender | ms | peak MB |\n| --- | --- | ---: | ---: |")
    results = []
    for case in chosen.values():
        torch.manual_seed(0)
        with torch.device(args.device):
            contenders = case.build()
        results.append(Result(case, measure(contenders, args.rounds, args.device)))
        print(*figure_rows(results[-1]), sep="\n", flush=True)

    print("\n| work | figure | measured | target | |\n| --- | --- | --- | --- | --- |")
    for result in results:
        for target in result.case.targets:
            print(target_row(result, target))
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
