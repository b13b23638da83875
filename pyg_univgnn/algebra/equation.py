"""Einsum equations over node indices."""

from typing import NamedTuple

CLIQUES = {3: "ik,kj->ij", 4: "ik,il,kj,lj,kl->ij"}
"""A factor on every side of a clique but ij, summed over its other nodes."""


class Equation(NamedTuple):
    """The letters of each operand and of the output."""

    inputs: tuple[str, ...]
    output: str

    @classmethod
    def parse(cls, text: str) -> "Equation":
        """Without ``->``, the output is the letters that occur once, sorted, as in torch."""
        left, arrow, output = text.replace(" ", "").partition("->")
        letters = left.replace(",", "")
        if not all(each.isascii() and each.isalpha() for each in letters + output):
            raise ValueError(
                f"equation is {text!r}, expected a letter for each node axis, as in 'ik,kj->ij'; "
                f"graphs and channels have no letter and no ellipsis"
            )
        if not arrow:
            output = "".join(sorted(each for each in letters if letters.count(each) == 1))
        return cls(tuple(left.split(",")), output)

    @property
    def num_summed(self) -> int:
        return len(set("".join(self.inputs)) - set(self.output))

    def gradient(self, place: int) -> "Equation":
        """For one operand: from the output's gradient, and then the other operands."""
        others = self.inputs[:place] + self.inputs[place + 1 :]
        return Equation((self.output, *others), self.inputs[place])

    def __str__(self) -> str:
        return f"{','.join(self.inputs)}->{self.output}"
