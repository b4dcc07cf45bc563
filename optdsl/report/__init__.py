"""What can be said of a rule without running it: where it is, what it costs, and the catalogue's page."""
