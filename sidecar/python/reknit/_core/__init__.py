"""The binding of libreknit: the world, its groups, and their calls on arrays and objects."""
