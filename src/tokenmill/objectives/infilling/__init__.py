"""GLM's blank infilling: `samples` picks a row's text, `spans` its blanks, `layout` its arrays."""
