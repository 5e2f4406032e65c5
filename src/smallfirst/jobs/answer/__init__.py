"""`answer`: labelling one table with as few calls as it takes."""
