"""What the benchmarks' command lines share."""

import argparse
from collections.abc import Collection, Mapping

import torch

from benchmarks.beside import Earlier
from benchmarks.measure import measure
from benchmarks.report import Result, beside_rows, figure_rows, ratio_rows, target_row
from benchmarks.targets import Case
from pyg_univgnn import set_backend


def options(program: str, description: str, cases: Mapping[str, Case]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(program, description=description)
    parser.add_argument("cases", nargs="*", help=f"names, or their starts: {', '.join(cases)}")
    parser.add_argument("--rounds", type=int, default=7, help="turns of each contender (default 7)")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", default=device, help="by default cuda if there is one, or cpu")
    parser.add_argument("--backend", default="auto", help="of set_backend: auto, torch or triton")
    return parser


def choose(
    parser: argparse.ArgumentParser, args: argparse.Namespace, cases: Mapping[str, Case]
) -> dict[str, Case]:
    """The cases that are asked for. It also sets the threads and the back end."""
    for start in args.cases:
        if not any(name.startswith(start) for name in cases):
            parser.error(f"no case starts with {start!r}; the cases are {', '.join(cases)}")
    if min(args.rounds, args.threads) < 1:
        parser.error("need --rounds >= 1 and --threads >= 1")
    if args.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error(f"--device is {args.device}, but torch finds no CUDA device")
    try:
        set_backend(args.backend)
    except (ValueError, ImportError) as error:
        parser.error(str(error))
    torch.set_num_threads(args.threads)
    site = torch.cuda.get_device_name(args.device) if "cuda" in args.device else args.device
    print(f"torch {torch.__version__}, {site}, {args.threads} threads, back end {args.backend}\n")
    return {name: case for name, case in cases.items() if name.startswith(tuple(args.cases) or "")}


def run(
    cases: Mapping[str, Case],
    args: argparse.Namespace,
    earlier: Earlier | None = None,
    without: Collection[str] = (),
) -> list[Result]:
    """Print tables of figures, of ratios, of the earlier version's times, and of targets."""
    print("| work | contender | ms | peak MB |\n| --- | --- | ---: | ---: |")
    results = []
    for name, case in cases.items():
        torch.manual_seed(0)
        with torch.device(args.device):
            contenders = {
                key: each
                for key, each in case.build().items()
                if key.split(" of ")[0] not in without
                and not (each.role == "peer" and "peers" in without)
            }
            contenders |= earlier(name, contenders) if earlier else {}
        roles = {key: (each.role, each.of) for key, each in contenders.items()}
        results.append(Result(case, measure(contenders, args.rounds, args.device), roles))
        del contenders  # Some hold gigabytes.
        print(*figure_rows(results[-1]), sep="\n", flush=True)

    _table(
        "work | contender | floor | over it | best peer | over it | memory over its",
        [row for result in results for row in ratio_rows(result)],
    )
    _table(
        "work | contender | ms | ms then | ratio",
        [row for result in results for row in beside_rows(result)],
    )
    kind = torch.device(args.device).type
    _table(
        "work | figure | measured | target | ",
        [
            target_row(result, target)
            for result in results
            for target in result.case.targets
            if target.device in (None, kind)
        ],
    )
    return results


def _table(header: str, rows: list[str]) -> None:
    if rows:
        print(f"\n| {header} |", "| --- " * (1 + header.count("|")) + "|", *rows, sep="\n")
