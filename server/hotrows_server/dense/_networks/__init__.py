"""This package has the ops of convolutional networks."""
