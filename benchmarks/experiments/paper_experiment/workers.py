"""Share the runs among processes. They are too small to gain from threads."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from multiprocessing import get_context
from pathlib import Path

import torch
from tqdm import tqdm

from benchmarks.experiments.paper_experiment.training import Run, advance


def finish(runs: Sequence[Run], folder: Path, jobs: int, device: str) -> None:
    """Train what the checkpoints in ``folder`` still lack."""
    done = {run: run.state(folder)["epoch"] for run in runs}
    waiting = deque(run for run in runs if done[run] < run.epochs)
    active: dict[Future[int], Run] = {}
    total = sum(run.epochs for run in runs)
    with (
        ProcessPoolExecutor(jobs, get_context("spawn"), _start_worker) as pool,
        tqdm(total=total, initial=sum(done.values()), unit="epoch") as progress,
    ):
        while waiting or active:
            while waiting and len(active) < jobs:
                run = waiting.popleft()
                active[pool.submit(advance, run, folder, device)] = run
            for future in wait(active, return_when=FIRST_COMPLETED).done:
                run, epoch = active.pop(future), future.result()
                if epoch < run.epochs:
                    waiting.appendleft(run)
                label = f"{run.task}, k = {run.order}, seed {run.seed}, epoch {epoch}"
                progress.set_postfix_str(label, refresh=False)
                progress.update()


def _start_worker() -> None:
    torch.set_num_threads(1)
    # A saturated sigmoid's gradients are denormal, which processors handle very slowly.
    torch.set_flush_denormal(True)
