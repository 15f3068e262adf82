"""From a model to text: sampling, beams and blanks, and exports that keep the prompt format."""

from tokenmill.core.errors import import_extra

import_extra("torch", "train")
