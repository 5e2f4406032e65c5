"""`verifier`: another model's verdict on the answer."""

from smallfirst.core.arrays import Floats
from smallfirst.core.output_table import Outputs
from smallfirst.rules.rule import Rule


class Verified(Rule):
    name = "verifier"
    needs = ("verdict",)

    def score(self, outputs: Outputs) -> Floats:
        return outputs.numbers("verdict")
