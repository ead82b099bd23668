"""The references of the larger groups of ops. `octavo.ops.reference` has them all."""
