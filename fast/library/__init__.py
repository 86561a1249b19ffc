"""The `torch.library` ops: a forward, a backward and their fakes for each op, over any backend.

An op cannot return None, so an output that a call does not have is an empty tensor.
"""
