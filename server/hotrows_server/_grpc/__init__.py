"""This package has the gRPC server, which runs in the owner process and in each worker."""
