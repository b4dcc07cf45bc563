"""A rule as equations for people to read, in plain text and in LaTeX. Nothing here feeds a kernel."""
