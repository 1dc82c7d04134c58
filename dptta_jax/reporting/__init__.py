"""From workdirs to tables, plots and a page."""
