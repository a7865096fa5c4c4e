"""This package wraps the blocking and the asyncio API of gRPC in one interface."""
