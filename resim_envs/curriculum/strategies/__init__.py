"""The built-in strategies, one module each. They use the public strategy interface alone."""
