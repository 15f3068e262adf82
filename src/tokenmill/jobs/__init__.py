"""A resumable pass over inputs, on threads or Ray, with true line numbers."""
