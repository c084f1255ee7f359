"""Each page reads what it shows, and hands it to a template."""

MOST_ROWS = 200
"""Of a table that has no further pages."""
