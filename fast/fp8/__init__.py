"""Linear layers on torchao's tensorwise FP8 recipe, with our own kernels for the casts and a backward around them.

They are no op of `OPS`: their definition is torchao's layer, and `FP8Check` judges them, against FP8's own rounding.
"""
