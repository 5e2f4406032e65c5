"""`import`: a recording from outputs that the user already has."""
