"""This package has the worker processes, which take gRPC calls on behalf of the owner process."""
