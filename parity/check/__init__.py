"""The sweep behind `twinops check`: its plan, workers, shrinking and reports."""
