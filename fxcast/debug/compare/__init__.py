"""Running a program in several ways, each in its own process, and choosing the best."""
