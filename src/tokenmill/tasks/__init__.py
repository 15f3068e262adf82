"""What can be trained: language models, image classifiers, your own task, or several at once."""
