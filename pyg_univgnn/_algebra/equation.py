"""Einsum equations over node indices, and the equations that the deep models use."""

from itertools import combinations
from string import ascii_lowercase
from typing import NamedTuple

from pyg_univgnn._algebra.options import check_count

CLIQUES = {3: "ik,kj->ij", 4: "ik,il,kj,lj,kl->ij"}
"""By the size of a clique: the product of all its sides but ij, summed over its other nodes."""

LETTERS = ascii_lowercase[8:] + ascii_lowercase[:8]
"""The alphabet, starting at i."""


def products(order: int, state_order: int) -> dict[int, str]:
    """Return the equations that update a state, by their number of letters.

    A state above pairs has one, the folklore Weisfeiler-Leman update, in which a new node takes
    each place of a tuple in turn.
    """
    order, state_order = check_count("order", order), check_count("state_order", state_order, 2)
    if state_order == 2 and order in CLIQUES:
        return {k: CLIQUES[k] for k in range(3, order + 1)}
    if state_order == 2:
        raise ValueError(
            f"order is {order}, expected 3 or 4, or state_order + 1; UniversalGNN takes any order"
        )
    if order != state_order + 1 or order > len(LETTERS):
        raise ValueError(
            f"order is {order} and state_order is {state_order}, expected order=state_order + 1, "
            f"of at most {len(LETTERS)}"
        )
    state, new = LETTERS[:state_order], LETTERS[state_order]
    return {order: f"{','.join(state.replace(old, new) for old in state)}->{state}"}


def pairs_into_tuples(order: int) -> list[str]:
    """Return the equations that write a tensor on pairs at each two places of a tuple."""
    return [f"{a}{b}->{LETTERS[:order]}" for a, b in combinations(LETTERS[:order], 2)]


class Equation(NamedTuple):
    """The letters of each operand and of the output."""

    inputs: tuple[str, ...]
    output: str

    @classmethod
    def parse(cls, text: str) -> "Equation":
        """Return the equation. As in torch, without ``->`` it keeps the letters that occur once."""
        left, arrow, output = text.replace(" ", "").partition("->")
        letters = left.replace(",", "")
        if not all(letter.isascii() and letter.isalpha() for letter in letters + output):
            raise ValueError(
                f"equation is {text!r}, expected a letter for each node axis, as in 'ik,kj->ij'; "
                f"graphs and channels have no letter and no ellipsis"
            )
        if not arrow:
            output = "".join(sorted(letter for letter in letters if letters.count(letter) == 1))
        return cls(tuple(left.split(",")), output)

    @property
    def num_summed(self) -> int:
        return len(set("".join(self.inputs)) - set(self.output))

    def gradient(self, place: int) -> "Equation":
        """Return the equation of one operand's gradient, from the output's and the others."""
        others = self.inputs[:place] + self.inputs[place + 1 :]
        return Equation((self.output, *others), self.inputs[place])

    def __str__(self) -> str:
        return f"{','.join(self.inputs)}->{self.output}"
