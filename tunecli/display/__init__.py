"""Terminal and notebook output: the live table, summaries and reports."""
