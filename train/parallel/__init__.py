"""Distributed training: ranks, layouts, sharding, and gradient reduction."""
