"""`answer`: finishing one table for as little as it takes."""
