"""The learned rules of Language Model Cascades. No default uses them."""
