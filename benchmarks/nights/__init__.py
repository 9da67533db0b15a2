"""`make nights`: a year of nightly runs, with nobody watching. docs/nights.md has the method."""
