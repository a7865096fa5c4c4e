"""This package has the gRPC handlers, which receive requests, schedule them and send replies."""
