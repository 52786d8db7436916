"""The typed settings, grouped by what they configure, and the recipes that fill them in."""
