"""`Loader`: an order, a corpus, an objective and a backend, joined and made resumable."""
