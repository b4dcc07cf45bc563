"""How large a spec may be. Each limit is far above any real rule and keeps a build quick."""

FILE_BYTES = 1_000_000
NESTING = 120  # expressions, blocks and helper calls inside one another
INLINING = 32  # helpers that call helpers
UNROLLING = 1_000  # turns of one loop with a constant bound
STATEMENTS = 20_000  # operations of one rule, after inlining and unrolling
EVALUATIONS = 100_000  # pieces of syntax visited for one rule
ITEMS = 1_000  # of one tuple, with those of the tuples inside it
ARGUMENTS = 100  # of one rule: state and hyperparameters
PARTS = 16  # modifiers and bases in one rule
STAGES = 32  # reductions, totals and matrix products that each wait for the one before
FLAGS = 16  # conditions that pick a variant
FAULTS = 100  # reported for one function
