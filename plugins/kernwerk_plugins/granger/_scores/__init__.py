"""The models whose weights rank the edges, and the choice of their settings."""
