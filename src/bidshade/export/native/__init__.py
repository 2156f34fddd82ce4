"""libbidshade: the kernels behind bidshade.h, and their ahead-of-time compilation."""
