"""Train KroneckerGNN with only hops and level set, beside GINE, GCN and Chemprop."""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from scipy.stats import sem
from torch_geometric import seed_everything
from tqdm import tqdm

from benchmarks.defaults import chemprop, loop
from benchmarks.defaults.loop import Run
from benchmarks.defaults.models import OURS
from benchmarks.defaults.tasks import Task, find_tasks
from benchmarks.experiments.deep.options import count
from pyg_univgnn import __version__

SETTINGS = "width", "layers", "hops", "lr"


def run(row: str, task: Task, model: str, seed: int, args: argparse.Namespace) -> Run:
    """Return one run, from its file if it has finished before."""
    settings = "-".join(f"{name}-{getattr(args, name)}" for name in SETTINGS)
    length = f"{task.minutes}-minutes" if task.minutes else f"{task.epochs}-epochs"
    path = args.out / __version__ / settings / f"{row}-{length}-{model}-seed-{seed}.json"
    if not path.exists():
        splits = task.load(seed)
        if model == "Chemprop":
            seconds = 60 * task.minutes or run(row, task, OURS, seed, args).seconds
            result = chemprop.fit(args.chemprop, task, splits, seed, seconds)
        else:
            seed_everything(seed)
            result = loop.fit(model, task, splits, args)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".tmp").write_text(json.dumps(result))
        path.with_suffix(".tmp").replace(path)
    return Run(*json.loads(path.read_text()))


def summary(row: str, task: Task, model: str, runs: list[Run], part: str) -> str:
    """Return a line of the table. ``part`` is ``"validation"`` or ``"test"``."""
    scores, digits = [getattr(each, part) for each in runs], task.score.digits
    spread = f" ± {sem(scores):.{digits}f}" if len(runs) > 1 else ""
    *_, seconds, epochs = np.mean(runs, axis=0)
    score = f"{np.mean(scores):.{digits}f}{spread}"
    return f"| {row} | {task.score.name} | {model} | {score} | {epochs:.0f} | {seconds:.0f} |"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.defaults",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    option, rows = parser.add_argument, list(find_tasks(Path()))
    models = [OURS, "GINE", "GCN", "Chemprop"]
    option("--rows", nargs="+", choices=rows, default=rows, metavar="ROW", help="to run")
    option("--models", nargs="+", choices=models, default=models, help="of those that a row has")
    option("--seeds", type=int, nargs="+", help="in place of each row's own")
    option("--share", type=float, default=1, help="of each row's epochs or minutes")
    option("--width", type=count, default=32, help="channels of pairs; nodes get twice as many")
    option("--layers", type=count, default=4, help="of our model and GINE")
    option("--hops", type=count, default=3, help="of our model")
    option("--lr", type=float, default=3e-3, help="AdamW's first learning rate")
    option("--validation", action="store_true", help="show these scores, not those of the test")
    option("--chemprop", type=Path, default="chemprop", help="its program")
    option("--root", type=Path, default="data", help="of the data sets")
    option("--out", type=Path, default="runs/defaults", help="for finished runs, to resume from")
    return parser.parse_args()


def main() -> None:
    args = parse()
    torch.set_flush_denormal(True)
    tasks, part = find_tasks(args.root), "validation" if args.validation else "test"
    print(f"| data | score | model | {part} | epochs | seconds |\n{'| --- ' * 6}|")
    for row in args.rows:
        task = tasks[row]
        epochs = max(1, round(args.share * task.epochs))
        task = task._replace(epochs=epochs, minutes=args.share * task.minutes)
        for model in [name for name in (OURS, *task.baselines) if name in args.models]:
            seeds = tqdm(args.seeds or range(task.seeds), f"{row}, {model}", leave=False)
            runs = [run(row, task, model, seed, args) for seed in seeds]
            print(summary(row, task, model, runs, part), flush=True)


if __name__ == "__main__":
    main()
