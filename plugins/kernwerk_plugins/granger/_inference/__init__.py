"""The tests that give each edge a p-value, and checks of what they assume."""
