"""`plan`: what each task of a whole log can save."""
