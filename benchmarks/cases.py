"""The cases on random graphs, with their targets."""

from functools import partial

from benchmarks import lineups
from benchmarks.targets import Case, Target, at_most, faster, ratio, under
from benchmarks.workloads import MEDIUM, PAPER, molecules, proteins

GROWTH = [
    Target(
        f"growth in {quantity}",
        quantity,
        lambda value: value["ours, 10x"] / value["ours"],
        "at most",
        lambda value: max(1.5 * value["Linear + ReLU, 10x"] / value["Linear + ReLU"], 15),
    )
    for quantity in ("time", "memory")
]

RECOMPUTED = [ratio("ours", "stored", "memory", "at most", 1 / 3)]

CASES = {
    "triples-product": Case(
        "the product on triples, one graph of 40, 16 channels",
        partial(lineups.triples, 40, 16),
        [faster(3, "torch.einsum")],
    ),
    "triples-memory": Case(
        "four blocks on triples, one graph of 100, width 8, inference",
        partial(lineups.triples_inference, 100),
        [under(1000)],
    ),
    "linear-molecules": Case(
        "2 → 2, 100 molecules, 64 channels",
        partial(lineups.linear, molecules(100), 64),
        [faster(15, "pelican-lite"), at_most(4, "Linear")],
    ),
    "linear-tiny": Case(
        "2 → 2, 32 graphs of 5 and 10 nodes, 64 channels",
        partial(lineups.linear, PAPER, 64),
        [faster(5, "pelican-lite")],
    ),
    "linear-proteins": Case(
        "2 → 2, 32 proteins, 32 channels", partial(lineups.linear, proteins(32), 32)
    ),
    "linear-single": Case(
        "2 → 2, one graph of 300, 32 channels", partial(lineups.linear, [300], 32)
    ),
    **{
        f"hidden-{level}": Case(
            f"order 3, 8 graphs of 50 to 90, {level} outputs",
            partial(lineups.hidden, MEDIUM, out_order),
            [at_most(bound, "sigmoid pass")],
        )
        for out_order, (level, bound) in enumerate([("graph", 4), ("node", 2.2), ("pair", 3.5)])
    },
    "hidden-relu": Case(
        "order 3, the same 8, ReLU, node outputs", partial(lineups.hidden, MEDIUM, 1, "relu")
    ),
    "hidden-molecules": Case("order 3, 100 molecules", partial(lineups.hidden, molecules(100))),
    "hidden-tiny": Case(
        "order 3, 32 graphs of 5 and 10 nodes, node outputs", partial(lineups.hidden, PAPER, 1)
    ),
    "single-3": Case(
        "order 3, one graph of 260", partial(lineups.single, 260, 3, 32), [under(600)]
    ),
    "single-4": Case(
        "order 4, one graph of 76, width 16", partial(lineups.single, 76, 4, 16), [under(600)]
    ),
    "kronecker": Case(
        "(2, 2) → 2, one graph of 100, width 8", partial(lineups.kronecker, 100, 8), [under(1000)]
    ),
    **{
        f"tenfold-{order}": Case(
            f"{name}, 100 and 1,000 molecules", partial(lineups.tenfold, order), GROWTH
        )
        for order, name in [(2, "2 → 2"), (3, "order 3")]
    },
    **{
        f"outlier-{order}": Case(
            f"{name}, 64 molecules and a graph of 200",
            partial(lineups.outlier, order),
            [at_most(2.5, "small alone", "large alone")],
        )
        for order, name in [(2, "2 → 2"), (3, "order 3")]
    },
    "model-molecules": Case(
        "UniversalGNN, order 3, 4 batches of 32 molecules",
        partial(lineups.paper_model, partial(molecules, 32), 3),
    ),
    "model-proteins": Case(
        "UniversalGNN, order 2, 4 batches of 32 proteins",
        partial(lineups.paper_model, partial(proteins, 32), 2),
    ),
    "convs-molecules": Case(
        "three convolutions, 4 batches of 32 molecules",
        partial(lineups.conv_model, partial(molecules, 32)),
    ),
    "convs-proteins": Case(
        "three convolutions, 4 batches of 32 proteins",
        partial(lineups.conv_model, partial(proteins, 32)),
    ),
    "deep-molecules": Case(
        "four blocks, 4 batches of 32 molecules",
        partial(lineups.deep_models, [molecules(32, seed) for seed in range(4)]),
    ),
    "deep-single": Case("four blocks, one graph of 100", partial(lineups.deep_models, [[100]])),
    "recomputed-molecules": Case(
        "eight blocks, recomputed, 3 hops, 256 molecules",
        partial(lineups.recomputed, molecules(256), hops=3, node_channels=0),
        RECOMPUTED,
    ),
    "recomputed-single": Case(
        "eight blocks, recomputed, one graph of 300", partial(lineups.recomputed, [300]), RECOMPUTED
    ),
    "block": Case(
        "PPGN's block, 32 molecules, 32 channels",
        partial(lineups.ppgn_block, molecules(32), 32),
        [ratio("a user's", "ours", "time", "at most", 1.2)],
    ),
}
