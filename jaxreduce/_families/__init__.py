"""A home for each family of functions: its operation, its stand-in and its derivative."""
