"""The web page over runs, corpora and curations. Only its server needs the `view` extra."""
