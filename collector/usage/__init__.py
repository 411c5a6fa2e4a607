"""Jobs as flat rows, and sums over many of them."""
