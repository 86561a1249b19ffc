"""Many ranks: who they are, how work and weights are laid out over them, and what they exchange."""
