"""Each module surveys one interface: its facts by name, its faults, and what it could not see."""
