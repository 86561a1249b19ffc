"""`twinops check`: choose an op's cases, run them in workers, shrink the failures and report."""
