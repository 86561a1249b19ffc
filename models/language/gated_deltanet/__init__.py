"""The Gated DeltaNet language model, with the config keys and parameter names of flash-linear-attention (fla)."""
