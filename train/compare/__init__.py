"""`twinops compare`: the same steps under two choices of ops, or two layouts."""
