"""The parts of a `Trainer`: its batches, its checked ops, how its passes execute, and the update."""
