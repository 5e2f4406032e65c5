"""`record`: running models into a recording."""
