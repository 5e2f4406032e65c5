"""Running a cascade on live models."""
