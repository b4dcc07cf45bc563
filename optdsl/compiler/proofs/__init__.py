"""What can be proved of a rule."""

from optdsl.compiler.rule import Rule
from optdsl.interface import Code


def state_codes(rule: Rule) -> dict[str, Code]:
    return {state.name: "signed" for state in rule.states if state.kind == "elements"}
