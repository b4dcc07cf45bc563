"""`optdsl build` as functions: find the specs, compile them, and bring a folder up to date."""
