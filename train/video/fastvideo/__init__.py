"""Turn a FastVideo training command into a twinops config."""
