"""Programs that use hotrows. Run them from the root of a checkout: python -m examples.demo"""
