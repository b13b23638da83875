"""What the benchmarks' command lines share."""

import argparse
from collections.abc import Mapping

import torch

from benchmarks.cases import Case
from benchmarks.measure import measure
from benchmarks.report import Result, figure_rows, target_row


def options(program: str, description: str, cases: Mapping[str, Case]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(program, description=description)
    parser.add_argument("cases", nargs="*", help=f"names, or their starts: {', '.join(cases)}")
    parser.add_argument("--rounds", type=int, default=7, help="turns of each contender (default 7)")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--device", default="cpu", help="such as cpu or cuda")
    return parser


def choose(
    parser: argparse.ArgumentParser, args: argparse.Namespace, cases: Mapping[str, Case]
) -> dict[str, Case]:
    """The cases that are asked for. It also sets the threads."""
    for start in args.cases:
        if not any(name.startswith(start) for name in cases):
            parser.error(f"no case starts with {start!r}; the cases are {', '.join(cases)}")
    if min(args.rounds, args.threads) < 1:
        parser.error("need --rounds >= 1 and --threads >= 1")
    torch.set_num_threads(args.threads)
    print(f"torch {torch.__version__}, {args.device}, {args.threads} threads\n")
    return {name: case for name, case in cases.items() if name.startswith(tuple(args.cases) or "")}


def run(cases: Mapping[str, Case], args: argparse.Namespace) -> list[Result]:
    """Print a table of figures, and one of targets."""
    print("| work | contender | ms | peak MB |\n| --- | --- | ---: | ---: |")
    results = []
    for case in cases.values():
        torch.manual_seed(0)
        with torch.device(args.device):
            contenders = case.build()
        results.append(Result(case, measure(contenders, args.rounds, args.device)))
        print(*figure_rows(results[-1]), sep="\n", flush=True)

    print("\n| work | figure | measured | target | |\n| --- | --- | --- | --- | --- |")
    for result in results:
        for target in result.case.targets:
            print(target_row(result, target))
    return results
