"""The one view of a gateway's figures, which the page, `/status`, `/metrics` and `gateway status` all show."""
