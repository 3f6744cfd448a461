"""Python values as JSON trees, and back."""
