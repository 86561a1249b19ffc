"""Training of language models: text data, the recipe, presets, and loading a trained model."""
