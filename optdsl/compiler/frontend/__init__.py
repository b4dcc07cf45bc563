"""From Python syntax to a Rule, by abstract interpretation."""
