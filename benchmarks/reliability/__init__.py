"""What threads survive. Each scenario checks its own outcome, and returns a sentence with its figures.

`python -m benchmarks.reliability` runs them at full size, and tests/reliability runs them small.
"""
