"""The output directory, its tables, and the HTML reports."""
