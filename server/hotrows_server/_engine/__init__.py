"""This package opens the native engine, and passes arrays to it by address."""
