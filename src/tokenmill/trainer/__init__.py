"""`Trainer` and `Evaluator`: a front on the training loop for a model of the user's own."""
