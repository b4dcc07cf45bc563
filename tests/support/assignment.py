"""Reads from an optimizer's groups what became of each parameter."""


def assignment(optimizer):
    """By name: the rule, then "undecayed" and the chunks where they apply, as in "Muon each"."""
    found = {}
    for group in optimizer.param_groups:
        words = [group["optdsl"].partition("/")[0], *["undecayed"] * (group.get("weight_decay") == 0)]
        words += [str(group["chunks"])] if "chunks" in group else []
        found |= dict.fromkeys(group["param_names"], " ".join(words))
    return found
