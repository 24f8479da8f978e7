"""LaTeX for a paper: table floats, macros for the values, and a methods paragraph."""
