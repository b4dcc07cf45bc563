"""What can be proved of a rule, over the real numbers."""

from optdsl.compiler.proofs.degrees import state_degrees
from optdsl.compiler.proofs.ranges import prove_ranges
from optdsl.compiler.rule import Rule
from optdsl.interface import Code


def state_codes(rule: Rule) -> dict[str, Code]:
    """The 8-bit code of each element state: no bit for a sign that it never has, and a wider range for a square."""
    nonnegative, _ = prove_ranges(rule)
    degrees = state_degrees(rule)

    def code(name: str) -> Code:
        if name not in nonnegative:
            return "signed"
        return "quadratic" if max(degrees[name]) >= 2 else "nonnegative"

    return {state.name: code(state.name) for state in rule.states if state.kind in ("elements", "matrix")}
