"""Money: what a call reserves, and how many rows it can see through."""
