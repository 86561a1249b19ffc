"""Judge a function on one case: trials, the tolerance rule and verdicts."""
