"""What can be trained: language models, image classifiers, your own task, or several at once."""

from tokenmill.core.errors import import_extra

import_extra("torch", "train")
