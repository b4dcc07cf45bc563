"""What the C and Triton back ends share: tables, the runner and the self-check."""
