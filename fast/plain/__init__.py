"""The efficient algorithms in plain PyTorch. Their heavy steps are `Step`s, which run compiled or as they are."""
