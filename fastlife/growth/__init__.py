"""When a run grows and shrinks: the expansion check and its rules, change points, pruning and novelty."""
