"""Layouts: which texts of a record make which documents, and which of them have loss."""
