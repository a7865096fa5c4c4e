"""Each benchmark checks a result, then times it beside its peer. Run: python -m benchmarks"""
