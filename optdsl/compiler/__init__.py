"""From a spec to a Plan. Nothing here imports torch."""
