"""What the package needs of the machine."""
