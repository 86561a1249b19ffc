"""Language models: text in, a trained model and samples out."""
