"""The solver for delay and ordinary differential equations."""
