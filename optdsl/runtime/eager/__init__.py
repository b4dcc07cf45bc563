"""Runs rules as plain torch operations, on any device and layout."""
