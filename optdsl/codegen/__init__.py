"""From a Plan to source text. Nothing here imports torch."""
