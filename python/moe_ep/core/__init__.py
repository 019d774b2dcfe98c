"""What the layers are built from."""
