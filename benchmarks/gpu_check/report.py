"""Write the events to a Markdown file and to the terminal, each as soon as it comes."""

from collections import Counter
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.gpu_check.plugin import Event

MOST_LINES = 12
"""Of an error's message. The log has all of it."""


@dataclass
class Tally:
    planned: list[str] = field(default_factory=list)
    outcomes: dict[str, str] = field(default_factory=dict)
    """For each test that has ended: passed, failed or skipped."""

    @property
    def passed(self) -> int:
        return list(self.outcomes.values()).count("passed")

    @property
    def failed(self) -> int:
        return list(self.outcomes.values()).count("failed")

    @property
    def not_run(self) -> list[str]:
        return [test for test in self.planned if test not in self.outcomes]

    def __str__(self) -> str:
        skipped = len(self.outcomes) - self.passed - self.failed
        ended = f"{self.passed} passed, {self.failed} failed, {skipped} skipped"
        return f"{ended}, {len(self.not_run)} not run"


class Report:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.log = path.with_name(f"{path.name}.log").absolute()
        self.log.write_text("")
        self.file = path.open("w", encoding="utf-8")

    def __enter__(self) -> "Report":
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()

    def write(self, text: str, shown: bool = True) -> None:
        print(text, file=self.file, flush=True)
        if shown:
            print(text, flush=True)

    def paragraphs(self, *texts: str) -> None:
        self.write("\n\n".join(texts) + "\n")

    def stage(self, title: str, events: Generator[Event, None, None]) -> Tally:
        """Return the count of these events. A plain pass or skip goes to the file alone."""
        self.paragraphs(f"## {title}")
        tally, notes = Tally(), Counter()
        with closing(events):
            for kind, test, text in events:
                name = test.rpartition("/")[2]
                if kind == "planned":
                    tally.planned.append(name)
                elif kind == "deadline":
                    notes["The time ran out"] += 1
                elif kind == "warning":
                    notes[f"Warning: {' '.join(text.split())[:300]}"] += 1
                else:
                    tally.outcomes[name] = kind
                    self.write_outcome(kind, name, text)
                    notes.update([f"Skipped: {text}"] if kind == "skipped" else [])
        for name in tally.not_run:
            self.write(f"- not run: `{name}`", shown=False)
        self.write("")
        for note, count in notes.items():
            self.paragraphs(note + (f" ({count} times)" if count > 1 else ""))
        return tally

    def write_outcome(self, kind: str, name: str, text: str) -> None:
        if kind == "failed":
            with self.log.open("a", encoding="utf-8") as log:
                print(f"\n{name}\n{text}", file=log)
            # Pytest marks the lines of a traceback that hold the error itself.
            errors = [line[1:].strip() for line in text.splitlines() if line.startswith("E ")]
            lines = list(filter(None, errors or text.splitlines()))[:MOST_LINES]
            self.write("\n  ".join([f"- **FAILED**: `{name}`", "```", *lines, "```"]))
        elif kind == "passed" and text:
            self.paragraphs(f"\n### `{name}`", text.strip())
        else:
            self.write(f"- {kind}: `{name}`", shown=False)
