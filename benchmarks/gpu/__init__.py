"""`make gpu`: everything that a first GPU should be asked, in one run with one report."""
