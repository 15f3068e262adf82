"""From a model to text: sampling, beams and blanks, and exports that keep the prompt format."""
