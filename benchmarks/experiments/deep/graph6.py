"""Unlabelled graphs, from files and from NetworkX."""

import sys
from pathlib import Path

import networkx as nx
import torch
from torch_geometric.data import Data


def read_lines(path: Path) -> list[str]:
    try:
        return path.read_text("utf-8-sig", "replace").splitlines()
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}")


def read_graph6(path: Path) -> list[nx.Graph]:
    """One graph for each line that is not blank."""
    graphs = []
    for number, line in enumerate(read_lines(path), start=1):
        code = line.strip().removeprefix(">>graph6<<")
        try:
            # NetworkX reads characters below the format's range as edges.
            if not all("?" <= letter <= "~" for letter in code):
                raise ValueError("its characters must lie from ? to ~")
            graphs += [nx.from_graph6_bytes(code.encode())] if code else []
        except (nx.NetworkXError, ValueError, IndexError) as error:
            sys.exit(f"Line {number} of {path}, {code[:40]!r}, is not a graph in graph6: {error}")
    return graphs


def relabelled(graph: Data) -> Data:
    return Data(graph.x, torch.randperm(graph.num_nodes)[graph.edge_index])


def to_data(graph: nx.Graph) -> Data:
    """Nodes must be numbered from 0. Each gets the feature 1."""
    edges = torch.tensor(list(graph.edges), dtype=torch.long).view(-1, 2).t()
    return Data(torch.ones(len(graph), 1), torch.cat([edges, edges.flip(0)], dim=1))
