"""Primitives, their derivatives and their stand-ins. Results keep the reduced axes."""
