"""Students that fill an answer field by field: by choosing, or by copying from the request."""
