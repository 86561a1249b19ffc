"""Optimizers and their schedule."""
