"""The public functions: signatures, checks, dtype policy and the jit boundary."""
