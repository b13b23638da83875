"""The experiments name what they cannot read in graph6 files and in tables of splits."""

import pytest

pytest.importorskip("networkx")

from benchmarks.experiments.deep.graph6 import read_graph6
from benchmarks.experiments.substructure_counting import read_splits


@pytest.mark.parametrize("read", [read_graph6, lambda path: read_splits(path, 3)])
def test_an_absent_file_is_named(read, tmp_path):
    with pytest.raises(SystemExit, match=r"Cannot read .*absent"):
        read(tmp_path / "absent")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("split\ntrain\n\n#N/A\ntest", "Line 4 is '#N/A'"),
        ("Title\nsplit\ntrain\nval\ntest", "Line 1 is 'Title'"),
        ("split,split\ntrain,val\nval,test\ntest,train", "Line 1 is 'split,split'"),
    ],
)
def test_a_bad_line_of_splits_is_named(text, cause, tmp_path):
    (file := tmp_path / "splits.csv").write_text(text)
    with pytest.raises(SystemExit, match=cause):
        read_splits(file, 3)
