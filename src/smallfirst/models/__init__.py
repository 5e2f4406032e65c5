"""What runs a model: the engines, and how a user names and configures a model."""
