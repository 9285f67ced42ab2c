"""A write on a base: new columns, and a choice of its rows. run.py has the steps."""
