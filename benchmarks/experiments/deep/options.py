"""The command line."""

import argparse
from pathlib import Path

from benchmarks.experiments.deep.networks import NAMES


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def model_options(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    option = parser.add_argument
    option("--models", nargs="+", choices=NAMES, default=["gin", "kronecker"], help="to compare")
    option("--order", type=int, choices=[3, 4], default=3, help="of KroneckerGNN")
    option("--state-order", type=int, choices=[2, 3], default=2, help="3 needs --order 4")
    option("--hops", type=count, default=2, help="of the local KroneckerGNN and our convolutions")
    option("--width", type=count, default=32, help="channels of pairs; nodes get twice as many")
    option("--layers", type=count, default=4, help="of each model")
    option("--seed", type=int, default=0, help="for all that is random")
    option("--device", default="cpu", help="such as cpu or cuda")
    option("--out", type=Path, default=Path("runs/deep"), help="for checkpoints to resume from")
    return parser


def separation_options(description: str) -> argparse.ArgumentParser:
    parser = model_options(description)
    option = parser.add_argument
    option("--max-nodes", type=count, help="larger graphs are misses; 200, or 80 on triples")
    option(
        "--frequency", type=float, help="no gate, and cos(f x), which magnifies rounding errors too"
    )
    parser.set_defaults(layers=8)
    return parser


def parse_separation(parser: argparse.ArgumentParser) -> argparse.Namespace:
    args = parser.parse_args()
    if args.state_order > 2 and args.order != args.state_order + 1:
        parser.error(f"--state-order {args.state_order} needs --order {args.state_order + 1}")
    args.max_nodes = args.max_nodes or (200 if args.state_order == 2 else 80)
    return args


def training_options(description: str, epochs: int) -> argparse.ArgumentParser:
    parser = model_options(description)
    option = parser.add_argument
    option("--epochs", type=count, default=epochs, help="for each model")
    option("--batch-size", type=count, default=32, help="graphs in a step")
    option("--optimizer", choices=["muon", "adam"], default="muon", help="for hidden matrices")
    option("--lr", type=float, default=2e-3, help="Adam's peak learning rate; Muon's is 5 times it")
    option("--weight-decay", type=float, default=0.1, help="decoupled, as in AdamW")
    return parser
