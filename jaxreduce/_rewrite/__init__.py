"""`reproducible`: runs a traced function again, with our reductions in the place of XLA's."""
