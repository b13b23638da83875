"""Copy each example of the folder given into an empty one, and run its --help and a short run.

Data sets are made up, in the formats that PyG would download, so that nothing is fetched.
"""

import gzip
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import networkx as nx
import numpy as np
import torch

OPTIONS = {
    "angles": "",
    "distributed_training": "--graphs 16 --epochs 1",
    "hypergraph_function": "--epochs 1",
    "large_graph": "--nodes 400 --roots 40 --epochs 1",
    "lightning_training": "--graphs 16 --epochs 1",
    "link_prediction": "--epochs 1",
    "moleculenet": "ESOL --root {data} --epochs 1 --seeds 0",
    "node_classification": "--root {data} --epochs 2 --runs 1",
    "qm7": "{data}/qm7.jsonl.gz --training 8 --minutes 0.02",
    "sampled_graph": "--nodes 240 --epochs 1",
    "set_function": "--epochs 1",
    "triangle_counting": "--graphs 32 --epochs 1",
    "zinc": "--root {data} --minutes 0.02",
}
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"


def write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def make_up_molecules(root: Path) -> None:
    rings = [
        {
            "atom_type": torch.arange(n) % 3,
            "bond_type": torch.from_numpy(nx.to_numpy_array(nx.cycle_graph(n), dtype=int)),
            "logP_SA_cycle_normalized": torch.tensor([n / 10]),
        }
        for n in range(3, 9)
    ]
    for split in "train", "val", "test":
        write(root / "raw" / f"{split}.pickle", pickle.dumps(rings))
        write(root / "raw" / f"{split}.index", b"0,1,2,3,4,5\n")
    table = "y,smiles\n" + "".join(f"{n / 10},C1C{'C' * n}1\n" for n in range(1, 21))
    write(root / "esol" / "raw" / "delaney-processed.csv", table.encode())
    pairs = ({"z": [6, 8], "pos": [[0, 0, 0], [1 + n / 10, 0, 0]], "y": n} for n in range(12))
    write(root / "qm7.jsonl.gz", gzip.compress("\n".join(map(json.dumps, pairs)).encode()))


def make_up_citations(root: Path) -> None:
    """The 500 nodes after those of ``x`` validate."""
    rows, raw = np.eye(3)[np.arange(600) % 3], root / "Cora" / "raw"
    for prefix, part in {"": rows[:30], "all": rows[:550], "t": rows[550:]}.items():
        for name in "xy":
            write(raw / f"ind.cora.{prefix}{name}", pickle.dumps(part))
    write(raw / "ind.cora.graph", pickle.dumps(nx.to_dict_of_lists(nx.cycle_graph(600))))
    write(raw / "ind.cora.test.index", "".join(f"{node}\n" for node in range(550, 600)).encode())


def run_alone(script: Path, options: list[str]) -> None:
    with TemporaryDirectory() as folder:
        launcher = TORCHRUN.split() if script.stem == "distributed_training" else []
        command = [sys.executable, "-I", *launcher, shutil.copy(script, folder), *options]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if script.stem == "sampled_graph" and "NeighborLoader needs a sampler" in result.stderr:
        return  # The extra "examples" has none, and `make test-sampling` runs this one.
    if result.returncode or not result.stdout:
        raise SystemExit(f"{script.name} {' '.join(options)} failed:\n{result.stderr}")


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with TemporaryDirectory() as data:
        make_up_molecules(Path(data))
        make_up_citations(Path(data))
        for script in sorted(Path(sys.argv[1]).rglob("*.py")):
            print(script.name, flush=True)
            run_alone(script, ["--help"])
            run_alone(script, [each.format(data=data) for each in OPTIONS[script.stem].split()])


if __name__ == "__main__":
    main()
