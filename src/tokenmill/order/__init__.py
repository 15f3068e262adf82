"""Which sample comes when: pure functions of a seed and a position, on integers alone."""
