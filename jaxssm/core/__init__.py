"""What both model families stand on: pytrees, constraints, small-matrix algebra, loops and data handling."""
