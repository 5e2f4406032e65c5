"""`--forward-keys`: each client pays its provider with its own key."""

from collections.abc import Mapping

from smallfirst.cascade.runtime.loaded_model import LoadedModel
from smallfirst.gateway.auth import KEY_HEADER, Keys
from smallfirst.gateway.client_errors import ClientError, is_header
from smallfirst.models.remote.forwarding import ClientKey
from smallfirst.models.remote.remote_engine import RemoteEngine


def client_key(headers: Mapping[str, str], last: LoadedModel, own: Keys) -> ClientKey | None:
    """None where the last model runs in the gateway. The gateway's `own` keys never leave it."""
    engine = last.backend.engine
    if not isinstance(engine, RemoteEngine):
        return None
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    given = [headers.get("x-api-key", ""), headers.get("api-key", ""), bearer * (scheme.casefold() == "bearer")]
    key = next((key for key in map(str.strip, given) if key and is_header(key) and key not in own), None)
    if not key:
        message = f"Send your provider's key as the API key, and the gateway's in the header {KEY_HEADER}."
        raise ClientError(401, message, "invalid_api_key")
    organization, project = (headers.get(f"openai-{name}", "") for name in ("organization", "project"))
    if not is_header(organization + project):
        raise ClientError(400, "OpenAI-Organization and OpenAI-Project must be ASCII.")
    return ClientKey(engine.client.address, key, organization or None, project or None)
