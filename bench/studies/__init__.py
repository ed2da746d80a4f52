"""The measurements behind the figures in the docs. They are not installed with the package."""
