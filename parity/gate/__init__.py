"""Certificates, their cache, and the gate that admits a call only with one."""
