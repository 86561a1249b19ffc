"""Turn a FastVideo launch script, command or YAML config into a twinops config."""
