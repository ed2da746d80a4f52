"""Each file trains with one work-around. Reports print the lines between its copy marks."""
