"""Watch a run: tracing, audits, bad steps, captures and replay."""
