"""The callbacks that every run has. They come before users' own, and so see averaged weights in place."""
