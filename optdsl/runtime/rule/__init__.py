"""What a built package says of a rule, and how a parameter group answers its questions."""
