"""The independence test and its null distributions."""
