"""No example: it keeps this command of version 0.4 working, in a checkout."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).resolve().parents[1]))
    from benchmarks.experiments.zinc import main

    main()
